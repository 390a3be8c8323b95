"""The largest network that gffn accepts."""

# Index tables are 32-bit, and a damaged or mistaken size must fail before it takes
# the machine's memory. Nested networks count with all that they contain.
LIMITS = {
    "nodes": 2**24,
    "edges": 2**27,
    "units": 2**26,
    "connections between units": 2**28,
    "parameters": 2**28,
    "levels of nesting": 32,
}


def check_limit(what: str, count: float) -> None:
    if count > LIMITS[what]:
        raise ValueError(
            f"The network would have {int(count):,} {what}; gffn's limit is "
            f"{LIMITS[what]:,}."
        )
