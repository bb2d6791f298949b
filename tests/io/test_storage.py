import dataclasses
import errno
import json
import os
import shutil
import signal
import sys

import chex
import jax
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import jaxmarl_gp as mg
from jaxmarl_gp.buffer import make_empty
from jaxmarl_gp.io.atomic_write import CorruptFileError, lock_directory
from jaxmarl_gp.io.record import Record
from jaxmarl_gp.io.run_directory import RunDirectory
from tests.processes import get_exit_status
from tests.tiny import (
    BrokenLearner,
    LeastSquaresLearner,
    Line,
    RecursiveLeastSquaresLearner,
    negative_distance,
)

LEARNER = LeastSquaresLearner()


def train(out, trials=2, seeds=2, learner=LEARNER, **options):
    return mg.train(learner, Line(), trials=trials, seeds=seeds, out=out, **options)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_results(directory):
    return (directory / "results.csv").read_text()


def edit_metadata(directory, **changes):
    metadata = json.loads((directory / "run.json").read_text())
    (directory / "run.json").write_text(json.dumps(metadata | changes))


def flip_byte(content, index):
    return content[:index] + bytes([content[index] ^ 0x55]) + content[index + 1 :]


@pytest.fixture
def directory(tmp_path):
    train(tmp_path / "run")
    return tmp_path / "run"


def test_loaded_run_equals_trained_run(directory):
    run, stored = train(None), mg.load(directory, learner=LEARNER, env=Line())
    assert_frame_equal(stored.results, run.results, check_exact=True)
    assert read_results(directory) == run.results.to_csv(index=False)
    assert stored.policy(seed=1)([0.3]) == run.policy(seed=1)([0.3])
    chex.assert_trees_all_equal(stored.transitions(1), run.transitions(1))
    assert stored.metadata["versions"][0]["numpy"] == np.__version__
    last = run.results.query("trial == 2").reset_index(drop=True)
    assert_frame_equal(stored.evaluate(), last, rtol=1e-12)
    assert (stored.evaluate(env=Line(push=4.0)).eval_return < last.eval_return).all()
    for name, source in {"saved": run, "copied": mg.load(directory)}.items():
        source.save(copy := directory.parent / name)
        assert read_results(copy) == read_results(directory)
        assert mg.load(copy, learner=LEARNER).policy(seed=1)([0.3]) == run.policy(seed=1)([0.3])


@pytest.mark.parametrize("learner", [LEARNER, RecursiveLeastSquaresLearner()])
def test_resume_in_new_process_equals_uninterrupted_run(learner, tmp_path):
    train(tmp_path / "uninterrupted", 4, 2, learner)
    train(tmp_path / "resumed", 2, 2, learner)
    assert get_exit_status(train, tmp_path / "resumed", 4, 2, learner) == 0
    assert read_results(tmp_path / "resumed") == read_results(tmp_path / "uninterrupted")


@pytest.mark.parametrize("chunk", [1, 4])
def test_more_seeds_and_trials_compute_only_what_is_new(chunk, tmp_path):
    expected = train(None, 12, 4, chunk=chunk).results
    train(tmp_path, 10, 4, chunk=chunk)
    stored = RunDirectory(tmp_path)
    stored.get_seed_file(3).unlink()
    for seed in range(3):  # a recomputed trial would overwrite this marker
        record = stored.read_record(seed, LEARNER, Line().spec)
        record.results["draw"][:] = -1
        stored.write_record(record, LEARNER)
    expected.loc[(expected.seed < 3) & (expected.trial <= 10), "draw"] = -1
    for _ in range(2):
        assert_frame_equal(train(tmp_path, 12, 4, chunk=chunk).results, expected, check_exact=True)


def train_and_die_during_save(out):
    def write_and_die(file, **arrays):
        file.write(b"PK\x03\x04")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    np.savez_compressed = write_and_die
    train(out, 3)


def test_kill_during_save_keeps_last_checkpoint(directory):
    before = mg.load(directory).results
    assert get_exit_status(train_and_die_during_save, directory) == -signal.SIGKILL
    assert_frame_equal(mg.load(directory).results, before)
    assert mg.load(directory).unfinished == [0, 1]
    assert_frame_equal(train(directory, 3).results, train(None, 3).results)
    assert not list(directory.rglob("*.partial"))


def test_full_disk_is_reported_and_keeps_last_checkpoint(directory, monkeypatch):
    def write_to_full_disk(file, **arrays):
        file.write(b"PK\x03\x04")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = read_files(directory / "seeds"), read_results(directory)
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez_compressed", write_to_full_disk)
        with pytest.raises(OSError, match=r"cannot write .*\.npz: No space left"):
            train(directory, 3)
    assert (read_files(directory / "seeds"), read_results(directory)) == before
    assert_frame_equal(train(directory, 3).results, train(None, 3).results)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[: len(content) // 2],
        lambda content: flip_byte(content, content.index(b"state.push.npy") + 60),
    ],
    ids=["truncated", "flipped-state-byte"],
)
def test_corrupt_finished_seed_is_reported_and_repaired_once(directory, caplog, corrupt):
    expected, file = read_results(directory), directory / "seeds" / "1.npz"
    file.write_bytes(content := corrupt(file.read_bytes()))
    with pytest.raises(ValueError, match=r"1\.npz is corrupt.*train into this directory"):
        mg.load(directory, learner=LEARNER).policy(seed=1)
    for _ in range(2):
        train(directory)
    assert read_results(directory) == expected and caplog.text.count("seed 1 restarts") == 1
    assert file.with_suffix(".damaged").read_bytes() == content
    assert mg.load(directory, learner=LEARNER).policy(1)([0.3]) == train(None).policy(1)([0.3])


def test_flipped_byte_never_changes_a_record(directory):
    file, run = directory / "seeds" / "0.npz", mg.load(directory, learner=LEARNER)
    content, expected, detected_count = file.read_bytes(), repr(run.record(0)), 0
    for index in np.random.default_rng(0).choice(len(content), 150, replace=False):
        file.write_bytes(flip_byte(content, index))
        try:
            assert repr(run.record(0)) == expected
        except CorruptFileError:
            detected_count += 1
    assert detected_count > 75


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda string: string[: len(string) // 2], r"run\.json is corrupt"),
        (lambda string: string.replace('"trials"', '"other"'), r"run\.json is corrupt"),
        (lambda string: string.replace('"angles"', '"angels"'), "unknown field 'angels'"),
        (lambda string: string.replace('"format": 2', '"format": 99'), "format 99.*upgrade"),
        (lambda s: s.replace('"state_dim": 1', '"state_dim": 4000000000'), "at most 1,000,000"),
    ],
)
def test_invalid_or_newer_metadata_is_reported(directory, edit, message):
    (directory / "run.json").write_text(edit((directory / "run.json").read_text()))
    with pytest.raises(ValueError, match=message):
        mg.load(directory)


@pytest.mark.parametrize("size", [{"seeds": [0, 4_000_000_000]}, {"trials": 4_000_000_000}])
def test_oversized_run_is_rejected(directory, size):
    edit_metadata(directory, **size)
    with pytest.raises(ValueError, match=r"must be at most .* got 4,000,000,00"):
        mg.load(directory)


@pytest.mark.parametrize("learner", [{"external": "\x1b[2J"}, {"type": "\x1b[2J", "fields": {}}])
def test_error_messages_escape_control_characters(directory, learner):
    edit_metadata(directory, learner=learner)
    with pytest.raises(ValueError, match=r"\\x1b\[2J") as error:
        mg.load(directory).policy(seed=0)
    assert str(error.value).isprintable()


def test_run_is_relocatable_and_holds_plain_arrays(directory):
    moved = shutil.move(directory, directory.parent / "moved")
    with np.load(moved / "seeds" / "0.npz", allow_pickle=False) as stored:
        push = stored["state.push"]
        assert all(type(array) is np.ndarray for array in stored.values())
    assert mg.load(moved, learner=LEARNER).policy(seed=0)([0.5]) == pytest.approx(-0.5 / push)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learner": LeastSquaresLearner(gain=0.5)}, r"\(learner.gain was 1.0, not 0.5\)"),
        ({"learner": RecursiveLeastSquaresLearner()}, "another run"),
        ({"learner": LeastSquaresLearner(reward=negative_distance)}, "learner.reward differs"),
        ({"env": Line(push=3.0)}, "env.push was 2.0, not 3.0"),
        ({"max_steps": 100}, "max_steps was None, not 100"),
        ({"trials": 1}, "holds seeds 0 to 1 and 2 trials: ask for at least those"),
        ({"seeds": 1}, "holds seeds 0 to 1"),
        ({"first_seed": 1}, "holds seeds 0 to 1"),
    ],
)
def test_train_rejects_directory_of_another_run(directory, changes, message):
    before = read_files(directory)
    arguments = {"learner": LEARNER, "env": Line(), "trials": 2, "seeds": 2}
    with pytest.raises(ValueError, match=message):
        mg.train(**arguments | changes, out=directory)
    assert read_files(directory) == before


def test_another_algorithm_version_is_replanned_but_not_resumed(directory, monkeypatch):
    expected = mg.load(directory, learner=LEARNER).policy(seed=0)([0.3])
    stale = dataclasses.replace(RunDirectory(directory).read_record(0), memory={"old": np.ones(5)})
    RunDirectory(directory).write_record(stale, LEARNER)
    monkeypatch.setattr(LeastSquaresLearner, "algorithm_version", 2)
    with pytest.raises(ValueError, match=r"algorithm_version \[1\], and this learner has \[2\]"):
        train(directory, 3)
    agent = mg.Agent.load(directory, learner=LEARNER)
    assert agent.act([0.3], explore=False) == pytest.approx(expected)


def train_in_locked_directory(out):
    with pytest.raises(ValueError, match="in use by a running job"):
        train(out, 3)


def test_train_rejects_locked_or_foreign_directory(directory, tmp_path):
    before = read_files(directory)
    with lock_directory(directory):
        assert get_exit_status(train_in_locked_directory, directory) == 0
    assert read_files(directory) == before
    (tmp_path / "results.csv").write_text("foreign")
    with pytest.raises(ValueError, match=r"already holds results\.csv"):
        train(tmp_path)
    assert read_results(tmp_path) == "foreign"


def test_run_that_failed_before_first_trial_accepts_new_settings(tmp_path):
    with pytest.raises(ArithmeticError):
        train(tmp_path, learner=BrokenLearner())
    assert mg.load(tmp_path).metadata["error"] == "ArithmeticError: a bug in the learner"
    assert len(train(tmp_path).results) == 4 and "error" not in mg.load(tmp_path).metadata


def test_code_named_in_a_file_is_never_imported(directory, tmp_path, monkeypatch):
    (tmp_path / "untrusted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    node = {"external": "untrusted:Class", "fields": {}}
    edit_metadata(directory, learner=node, env=node, env_name="untrusted:Class")
    run = mg.load(directory)
    assert len(run.results) == 4 and len(run.transitions(0).obs) == 12 and run.env is None
    with pytest.raises(ValueError, match="needs your own"):
        run.policy(seed=0)
    with pytest.raises(ValueError, match="trained with another learner"):
        mg.load(directory, learner=LEARNER)
    assert "untrusted" not in sys.modules


def make_reward(target=0.0, limit=np.inf):
    return lambda obs, action, next_obs: -((next_obs[0] - target) ** 2) - (abs(obs[0]) > limit)


def test_load_accepts_only_the_reward_that_was_trained(tmp_path):
    env, record = mg.envs.MultiCartPole(rest=True), Record(0, {"env_steps": np.array([12])})
    record = dataclasses.replace(record, transitions=train(None).transitions(0))
    mg.Run(mg.CPT(reward=env.reward), env.spec, {0: Record(0)}).save(tmp_path / "built-in")
    for name, reward in {"own": make_reward(), "learned": None}.items():
        mg.Run(mg.CPT(reward=reward), Line().spec, {0: record}).save(tmp_path / name)
    assert mg.load(tmp_path / "built-in").learner.reward.__self__ == env
    with pytest.raises(ValueError, match=r"needs your own .*make_reward.*reward="):
        _ = mg.load(tmp_path / "own").learner
    equivalent = Line().reward
    assert mg.load(tmp_path / "own", reward=equivalent).learner == mg.CPT(reward=equivalent)
    for name, reward in [
        ("own", make_reward(target=0.01)),
        ("own", make_reward(limit=20.0)),  # differs only far from the data
        ("learned", make_reward()),
        ("built-in", mg.envs.MultiCartPole().reward),
    ]:
        with pytest.raises(ValueError, match=r"another learner or reward.*replan"):
            mg.load(tmp_path / name, reward=reward)


def test_edited_reward_is_not_resumed_but_can_be_replanned(tmp_path):
    train(tmp_path, learner=LeastSquaresLearner(reward=make_reward()))
    edited = LeastSquaresLearner(gain=0.5, reward=make_reward(target=0.5))
    with pytest.raises(ValueError, match=r"a value of learner\.reward was"):
        train(tmp_path, 3, learner=dataclasses.replace(edited, gain=1.0))
    replanned = mg.load(tmp_path).replan(edited)
    assert replanned.policy(1)([0.3]) == pytest.approx(0.5 * train(None).policy(1)([0.3]))


@dataclasses.dataclass(eq=False)
class Device:
    position: float = 0.5
    log: list = dataclasses.field(default_factory=list)

    def reward(self, obs, action, next_obs):
        return -(next_obs[0] ** 2)


def test_agent_saves_with_stateful_reward_owner_and_numpy_integers(tmp_path):
    device = Device()
    spec = mg.Spec(state_dim=1, action_low=[-1], action_high=[1], trial_steps=np.int64(3))
    agent = mg.Agent(LeastSquaresLearner(reward=device.reward), spec, seed=np.int64(3))
    for _ in range(2):
        obs, action = [device.position], agent.act([device.position])
        device.position += 2 * action[0]
        device.log.append(device)
        agent.observe(obs, action, -(device.position**2), [device.position])
        agent.learn()
        agent.save(tmp_path)
    loaded = mg.Agent.load(tmp_path, learner=LeastSquaresLearner(reward=Device().reward))
    chex.assert_trees_all_equal(loaded.run().transitions(3), agent.run().transitions(3))


def test_agent_that_starts_from_probes_saves_and_loads(tmp_path):
    mg.train(mg.MLPR(), mg.envs.Gridworld(), seeds=1, trials=1, out=tmp_path / "simulation")
    (agent := mg.Agent.load(tmp_path / "simulation")).save(tmp_path / "agent")
    loaded = mg.Agent.load(tmp_path / "agent")
    chex.assert_trees_all_equal(loaded.run().record(0).memory, agent.run().record(0).memory)


def test_report_does_not_write_through_a_symlink(directory, tmp_path):
    (outside := tmp_path / "outside").write_text("original")
    (directory / "report").mkdir()
    (directory / "report" / ".summary.csv.partial").symlink_to(outside)
    mg.report(directory)
    assert outside.read_text() == "original" and (directory / "report" / "summary.csv").is_file()


def test_team_seed_file_is_under_1_mb_for_any_values(tmp_path):
    """Random values of the stored shapes are the worst case for compression."""
    spec, rng = mg.envs.MultiCartPoleTeam().spec, np.random.default_rng(0)
    team = mg.CPT().specialize(spec)
    with jax.enable_x64(True):
        state = jax.eval_shape(lambda: team.compress_state(team.init(spec, jax.random.key(0))))
    shapes = state, make_empty(spec, 15 * spec.trial_steps)
    state, data = jax.tree.map(lambda a: rng.normal(size=a.shape).astype(a.dtype), shapes)
    mg.Run(team, spec, {0: Record(0, memory=state, transitions=data)}).save(tmp_path)
    assert (tmp_path / "seeds" / "0.npz").stat().st_size < 1_000_000
