"""Decides what a replica's answers to its two checks say about it. This module is pure.

Each check compares two fingerprints, by the most probability that moved between tokens at any step.

- The self-check compares a replica with itself: two answers after a load, or after a restart one answer with its first.
  The first self-check that passes records the fingerprint for these weights and this engine.
- The model check compares a replica with the recorded fingerprint, and its files with their hashes. A replica that
  fails it several times in a row is rejected, and gets no requests until it passes.
"""

from dataclasses import dataclass, field, replace

from cluster.protocol.verification import CheckResults, Fingerprint, ModelCheck, VerificationSpec, distance

REJECT_AFTER_FAILURES = 3


@dataclass
class CheckHistory:
    """Keeps one replica's results, across its generations."""

    results: CheckResults = field(default_factory=CheckResults)
    first_answer: Fingerprint | None = None
    failures: int = 0
    """The replica has failed this many model checks since it last passed one."""

    def note_restart(self) -> None:
        """Clears the results, except that a replica which was rejected must pass before it serves again."""
        self.results = CheckResults(rejected=self.results.rejected)

    def note_self_check(self, spec: VerificationSpec, answers: list[Fingerprint]) -> None:
        """Compares the last answer with the first that the replica ever gave."""
        if answers and self.first_answer is None:
            self.first_answer, *answers = answers
        gap = distance(self.first_answer, answers[-1]) if self.first_answer and answers else None
        self.results = replace(
            self.results, self_check="inconclusive" if gap is None else "passed" if gap <= spec.tolerance else "differs"
        )

    def note_model_check(self, spec: VerificationSpec, answer: Fingerprint | None) -> None:
        gap = distance(spec.fingerprint, answer) if spec.fingerprint and answer else None
        if spec.files_intact is False:
            self._fail("Its files no longer have the hashes that they had when it loaded.")
        elif gap is not None and gap > spec.tolerance:
            self._fail(f"Its token probabilities differ by {gap:.2f} from those recorded for these weights.")
        elif gap is None and spec.fingerprint:
            # Silence neither adds to its failures nor clears them.
            self.results = replace(self.results, model_check="inconclusive", detail="It did not answer the check.")
        else:
            self.failures = 0
            detail = None if gap is not None else "No fingerprint is recorded for these weights and this engine."
            if spec.hashes_suffice:
                detail = None if spec.files_intact else "Its files cannot be checked."
            self.results = CheckResults(self.results.self_check, "inconclusive" if detail else "passed", detail)

    def note_evasion(self) -> None:
        """Counts the silence of an untrusted host as a failure, or it could pass by never answering."""
        self._fail("It did not answer the check.", "inconclusive")

    def _fail(self, detail: str, result: ModelCheck = "failed") -> None:
        self.failures += 1
        self.results = CheckResults(self.results.self_check, result, detail, self.failures >= REJECT_AFTER_FAILURES)
