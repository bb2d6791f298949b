import dataclasses
import functools
import json
from typing import NamedTuple

import jax
import numpy as np
import pytest
import tinygp

import jaxmarl_gp as mg
from jaxmarl_gp.io import serialization
from jaxmarl_gp.io.named_arrays import flatten_tree, unflatten_tree
from jaxmarl_gp.io.record import Record, tabulate_results
from jaxmarl_gp.io.serialization import decode_settings, encode_settings, find_difference


class Pair(NamedTuple):
    first: object
    second: object


def round_trip(value):
    return decode_settings(json.loads(json.dumps(encode_settings(value))))


@pytest.mark.parametrize("name", mg.learners.LEARNERS)
def test_every_learner_round_trips(name):
    assert round_trip(mg.learners.LEARNERS[name]()) == mg.learners.LEARNERS[name]()


@pytest.mark.parametrize("name", mg.envs.registry.TASKS)
def test_every_task_round_trips_with_its_spec_and_reward(name):
    env = mg.envs.make(name)
    assert round_trip(env) == env and round_trip(env.spec) == env.spec
    if reward := getattr(env, "reward", None):
        assert encode_settings(round_trip(reward)) == encode_settings(reward)


def test_every_type_tag_resolves_to_its_own_class():
    for tag in serialization.TYPE_PATHS:
        assert serialization.find_type_tag(serialization.resolve_type_tag(tag)) == tag


def test_tinygp_kernel_round_trips():
    matern = tinygp.kernels.Matern52(0.5, tinygp.kernels.L2Distance())
    kernel = 2.0 * matern + tinygp.transforms.Linear(np.array([1.0, 3.0]), tinygp.kernels.Exp())
    x = np.random.default_rng(0).normal(size=(3, 2))
    np.testing.assert_array_equal(round_trip(kernel)(x, x), kernel(x, x))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda node: node["fields"].pop("carts"), "lacks the field 'carts'"),
        (lambda node: node["fields"].update(wheels=4), "unknown field 'wheels'"),
        (lambda node: node["fields"].update(carts=-1), "carts"),
        (lambda node: node.update(type="os:system"), "unknown type tag"),
    ],
)
def test_invalid_settings_raise_value_error(edit, message):
    edit(node := encode_settings(mg.envs.MultiCartPole()))
    with pytest.raises(ValueError, match=message):
        decode_settings(node)


def test_external_objects_are_compared_by_their_immutable_settings():
    @dataclasses.dataclass
    class Device:
        readings: list

    def compare(stored, given):
        return find_difference(encode_settings(stored), encode_settings(given), "env")

    assert compare(Pair(1, Device([])), Pair(1, Device([0.5]))) == ""
    assert compare(Pair(1, np.nan), Pair(2, np.nan)) == "env.first was 1, not 2"
    assert compare(*(functools.partial(round, ndigits=n) for n in (1, 2))).endswith("1, not 2")


@pytest.mark.parametrize("seed", range(20))
def test_random_trees_round_trip(seed):
    rng = np.random.default_rng(seed)

    def make_tree(depth):
        if depth == 0:
            array = rng.normal(size=rng.integers(0, 3, rng.integers(3))).T
            return [None, (), np.array(array), np.array(array > 0)][rng.integers(4)]
        a, b = make_tree(depth - 1), make_tree(rng.integers(depth))
        return ((a, b), [a, b], {"x": a, "y": b}, Pair(a, b))[rng.integers(4)]

    tree = make_tree(4)
    template = jax.tree.map(np.zeros_like, tree)
    assert repr(unflatten_tree(template, flatten_tree(tree, "state"), "state")) == repr(tree)


def test_state_may_hold_prng_keys_and_omit_subtrees():
    template = jax.eval_shape(lambda: Pair(jax.random.key(0), Pair(np.zeros(2), np.zeros(3))))
    state = unflatten_tree(template, flatten_tree(Pair(jax.random.key(7), None), "s"), "s")
    assert state.first == jax.random.key(7) and state.second is None


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"first": np.zeros(3), "second": None}, r"'s.first' must have shape \(2,\), got \(3,\)"),
        ({"first": np.zeros(2, int), "second": None}, "must have dtype float64, got int"),
        ({"second": None}, "'s.first' is missing"),
        ({"first": np.zeros(2), "second": np.zeros(1)}, "'s.second' is unknown"),
    ],
)
def test_state_that_differs_from_template_raises_value_error(stored, message):
    with pytest.raises(ValueError, match=message):
        unflatten_tree(Pair(np.zeros(2), None), flatten_tree(stored, "s"), "s")


def test_results_with_different_columns_are_aligned():
    record = Record(0).append_results({"env_steps": 5, "sweeps": 3})
    record = record.append_results({"env_steps": [10, 15], "planner": ["ilqr", "shooting"]})
    table = tabulate_results([Record(1, status=mg.Status.FIT_FAILED), record, Record(2)], 3)
    assert table.planner.tolist() == ["", "ilqr", "shooting", "", "", ""]
    assert table.status.tolist() == ["ok"] * 3 + ["fit_failed"] * 3
    np.testing.assert_array_equal(table.sweeps, [3, *[np.nan] * 5])


def test_insufficient_data_marks_the_last_row_until_the_next_update():
    record = Record(0).append_results({"env_steps": 5}, status=mg.Status.INSUFFICIENT_DATA)
    assert tabulate_results([record], 1).status.tolist() == ["insufficient_data"]
    assert record.append_results({"env_steps": 9}).status == mg.Status.OK
