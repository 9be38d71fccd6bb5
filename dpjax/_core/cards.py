"""The GPUs that a step can be compiled and modelled for, with NVIDIA's published figures."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    device_kind: str
    compute_capability: tuple[int, int]
    cores: int
    shared_memory: int
    """The bytes of shared memory in each core."""
    memory: int
    memory_bandwidth: float
    """Peak bytes a second."""
    flops: float
    """The peak rate of dense matrix products on 16-bit operands."""
    nvlinks: int


CARDS = {
    card.name: card
    for card in (
        Card(
            "H100",
            "NVIDIA H100 80GB HBM3",
            (9, 0),
            132,
            233_472,
            84_942_979_072,
            3.35e12,
            989e12,
            18,
        ),
        Card(
            "A100",
            "NVIDIA A100-SXM4-80GB",
            (8, 0),
            108,
            167_936,
            85_899_345_920,
            2.039e12,
            312e12,
            12,
        ),
        Card("B200", "NVIDIA B200", (10, 0), 148, 233_472, 193_273_528_320, 7.7e12, 2250e12, 18),
        Card(
            "RTX PRO 6000",
            "NVIDIA RTX PRO 6000 Blackwell Server Edition",
            (12, 0),
            188,
            102_400,
            102_641_958_912,
            1.792e12,
            468e12,
            0,
        ),
    )
}


def card_named(name: str) -> Card:
    """The card with this name, whatever its case and spaces. "PCIe" is the one without NVLink."""

    def plain(name: str) -> str:
        return "".join(filter(str.isalnum, name.upper()))

    known = {plain(x): card for card in CARDS.values() for x in (card.name, card.device_kind)}
    known["PCIE"] = CARDS["RTX PRO 6000"]
    if not isinstance(name, str) or plain(name) not in known:
        names = ", ".join(f'"{name}"' for name in CARDS)
        raise ValueError(f"card={name!r} is not valid. Pass one of {names}.")
    return known[plain(name)]
