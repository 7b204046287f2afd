"""How much input is accepted. Anything larger is refused before work on it starts."""

GROUPS = 5_000
STEPS = 1_000_000_000
GROUPS_TIMES_PHASES = 100_000
JSON_BYTES = 64 * 2**20
JSON_DEPTH = 32
TABLE_BYTES = 256 * 2**20


def require(what: str, amount: int, limit: int, remedy: str) -> None:
    if amount > limit:
        raise ValueError(f"{what} is {amount:,}, and the limit is {limit:,}. {remedy}")
