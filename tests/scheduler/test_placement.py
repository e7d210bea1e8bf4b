import random

import pytest
from support.inside import GIB

from foldrunner.core.scheduler.placement import CardState, Tenant, place, slots
from foldrunner.core.system.visibility import Board, Card, visible_cards

BOARDS = [Board(uuid, [Card(uuid, "card", GIB)]) for uuid in ("GPU-aa1", "GPU-aa2", "GPU-b")]


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2, 0", [2, 0]),
        ("0,2,-1,1", [0, 2]),
        ("0,7,1", [0]),
        ("1,1", []),
        ("1gpu2,2", [1, 2]),
        ("GPU-b,GPU-aa1", [2, 0]),
        ("GPU-b,GPU-aa,GPU-aa1", [2]),
        ("0,GPU-b", [0]),
        ("GPU-b,0", [2]),
    ],
)
def test_cuda_visible_devices(variable, expected):
    assert [card.uuid for card in visible_cards(BOARDS, variable)] == [BOARDS[index].uuid for index in expected]


@pytest.mark.parametrize("seed", range(50))
def test_placement_fills_the_cards_and_never_promises_more_than_there_is(seed):
    draw = random.Random(seed)
    cards = [Card(str(index), "card", draw.randint(4, 24) * GIB) for index in range(draw.randint(1, 4))]
    foreign = {card: draw.randint(0, 3) * GIB for card in cards}
    tenants = {card: [] for card in cards}
    for _ in range(40):
        budget = draw.randint(1, 8) * GIB
        left = {card: card.capacity - foreign[card] - sum(one.budget for one in tenants[card]) for card in cards}
        states = [
            CardState(card, card.capacity - foreign[card] - sum(one.used for one in tenants[card]), tenants[card])
            for card in cards
        ]
        chosen = place(states, 1, {card.uuid: budget for card in cards})
        assert (chosen is None) == (max(left.values()) < budget)
        if chosen:
            assert left[chosen[0].card] >= budget
            tenants[chosen[0].card].append(Tenant(budget, draw.randint(0, budget)))


def test_a_trial_of_two_gpus_needs_two_different_cards():
    cards = [Card("large", "card", 80 * GIB), Card("small", "card", 8 * GIB)]
    budgets = {"large": 4 * GIB, "small": 4 * GIB}
    assert (slots(cards, 1, budgets), slots(cards, 2, budgets)) == (22, 2)
