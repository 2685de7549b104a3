from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from voltray.actors.placement import Machine, Wish, place
from voltray.engine.messages import Address


def machine(name, cpus, suspect=False, **more):
    return Machine(name, name, cpus, {"CPU": cpus, "memory": 100, **more}, suspect)


def lanes(count, cpus=0.1):
    sources = [Wish(Address("source", n), {"CPU": cpus}) for n in range(count)]
    return sources + [Wish(Address("sink", n), {"memory": 1}, [Address("source", n)]) for n in range(count)]


def test_sources_spread_by_cores_and_avoid_a_head_with_none():
    placed = place(lanes(6), [machine("head", 0), machine("small", 2), machine("large", 4)], {})
    assert Counter(placed.values()) == {"small": 4, "large": 8}


def test_survivors_stay_and_a_silent_machine_is_the_last_resort():
    before = place(lanes(2), [machine("a", 1), machine("b", 1)], {})
    survivors = {address: name for address, name in before.items() if name == "a"}
    machines = [machine("a", 1), machine("b", 1, suspect=True)]
    assert set(place(lanes(2), machines, survivors).values()) == {"a"}
    assert place(lanes(2, cpus=1), machines, survivors) == before


def test_spreading_afresh_leaves_a_pinned_actor_alone():
    wishes = [Wish(Address("source", n), {"CPU": 0.1}, pinned=n == 1) for n in range(2)]
    current = dict.fromkeys((wish.address for wish in wishes), "a")
    assert place(wishes, [machine("a", 1), machine("b", 1)], current, afresh=True) == {
        ("source", 0): "b",
        ("source", 1): "a",
    }


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 8), min_size=1, max_size=6), st.integers(1, 30), st.sampled_from([0.1, 0.5, 1]))
def test_no_machine_is_overfilled_no_room_is_wasted_and_each_sink_is_beside_its_source(cores, count, cpus):
    machines = [machine(str(n), each) for n, each in enumerate(cores)]
    placed = place(lanes(count, cpus), machines, {})
    sources = Counter(placed["source", n] for n in range(count))
    assert all(sources[each.id] <= round(each.cpus / cpus) for each in machines)
    assert sources[None] == max(0, count - round(sum(cores) / cpus))
    assert all(placed["sink", n] == placed["source", n] for n in range(count) if placed["source", n])
    assert place(lanes(count, cpus), machines, {a: name for a, name in placed.items() if name}) == placed
