"""What a replica's answers say about it."""

from dataclasses import dataclass, field, replace

from cluster.protocol.verification import Checks, Evidence, Fingerprint, distance

REJECT_AFTER_FAILURES = 3


@dataclass
class Verdicts:
    """Of one replica, across its generations."""

    checks: Checks = field(default_factory=Checks)
    first_answer: Fingerprint | None = None
    failures: int = 0

    def restarted(self) -> None:
        # One that was rejected must pass before it serves again.
        self.checks = Checks(rejected=self.checks.rejected)

    def self_checked(self, evidence: Evidence, answers: list[Fingerprint]) -> None:
        """Compares the last answer with the first that the replica ever gave."""
        if answers and self.first_answer is None:
            self.first_answer, *answers = answers
        gap = distance(self.first_answer, answers[-1]) if self.first_answer and answers else None
        self.checks = replace(
            self.checks,
            self_check="inconclusive" if gap is None else "passed" if gap <= evidence.tolerance else "differs",
        )

    def model_checked(self, evidence: Evidence, answer: Fingerprint | None) -> None:
        gap = distance(evidence.fingerprint, answer) if evidence.fingerprint and answer else None
        if evidence.files_intact is False:
            self._failed("Its files no longer have the hashes that they had when it loaded.")
        elif gap is not None and gap > evidence.tolerance:
            self._failed(f"Its token probabilities differ by {gap:.2f} from those recorded for these weights.")
        elif gap is None and evidence.fingerprint:
            # Silence neither adds to its failures nor clears them.
            self.checks = replace(self.checks, model_check="inconclusive", detail="It did not answer the check.")
        else:
            self.failures = 0
            detail = None if gap is not None else "No fingerprint is recorded for these weights and this engine."
            if evidence.hashes_suffice:
                detail = None if evidence.files_intact else "Its files cannot be checked."
            self.checks = Checks(self.checks.self_check, "inconclusive" if detail else "passed", detail)

    def _failed(self, detail: str) -> None:
        self.failures += 1
        self.checks = Checks(self.checks.self_check, "failed", detail, self.failures >= REJECT_AFTER_FAILURES)
