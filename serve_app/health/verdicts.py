"""What a replica's answers say about it."""

from dataclasses import dataclass, field, replace

from cluster.protocol.verification import CheckResults, Fingerprint, VerificationSpec, distance

REJECT_AFTER_FAILURES = 3


@dataclass
class Verdicts:
    """Of one replica, across its generations."""

    checks: CheckResults = field(default_factory=CheckResults)
    first_answer: Fingerprint | None = None
    failures: int = 0

    def restarted(self) -> None:
        # One that was rejected must pass before it serves again.
        self.checks = CheckResults(rejected=self.checks.rejected)

    def self_checked(self, verification: VerificationSpec, answers: list[Fingerprint]) -> None:
        """Compares the last answer with the first that the replica ever gave."""
        if answers and self.first_answer is None:
            self.first_answer, *answers = answers
        gap = distance(self.first_answer, answers[-1]) if self.first_answer and answers else None
        self.checks = replace(
            self.checks,
            self_check="inconclusive" if gap is None else "passed" if gap <= verification.tolerance else "differs",
        )

    def model_checked(self, verification: VerificationSpec, answer: Fingerprint | None) -> None:
        gap = distance(verification.fingerprint, answer) if verification.fingerprint and answer else None
        if verification.files_intact is False:
            self._failed("Its files no longer have the hashes that they had when it loaded.")
        elif gap is not None and gap > verification.tolerance:
            self._failed(f"Its token probabilities differ by {gap:.2f} from those recorded for these weights.")
        elif gap is None and verification.fingerprint:
            # Silence neither adds to its failures nor clears them.
            self.checks = replace(self.checks, model_check="inconclusive", detail="It did not answer the check.")
        else:
            self.failures = 0
            detail = None if gap is not None else "No fingerprint is recorded for these weights and this engine."
            if verification.hashes_suffice:
                detail = None if verification.files_intact else "Its files cannot be checked."
            self.checks = CheckResults(self.checks.self_check, "inconclusive" if detail else "passed", detail)

    def _failed(self, detail: str) -> None:
        self.failures += 1
        self.checks = CheckResults(self.checks.self_check, "failed", detail, self.failures >= REJECT_AFTER_FAILURES)
