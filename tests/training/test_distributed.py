"""Data-parallel fits in real processes, against the same fits in this one."""

import functools
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import netwrap
from tests.torchrun import ROOT, free_port, torchrun
from tests.training import distributed_scenarios as scenarios
from tests.training.distributed_scenarios import LABELS, N_ROWS, SAME_AS_ALONE, WEIGHTS, X, outcome

pytestmark = [
    pytest.mark.xdist_group("distributed"),  # the tests share their launches
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
alone = functools.partial(scenarios.build, False)


class Job:
    def __init__(self, n_workers, folder):
        self.n_workers, self.folder = n_workers, folder
        scenarios.resumed(alone, folder, epochs=2)  # the checkpoint that the workers go on from
        self.process = torchrun(n_workers, "-m", scenarios.__name__, folder)
        assert self.process.returncode == 0, self.process.stderr
        self._results = read_results(folder, n_workers)

    def __getitem__(self, name):
        """One result per worker."""
        results = [results[name] for results in self._results]
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results


def read_results(folder, n_workers):
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(n_workers)]


@pytest.fixture(scope="module", params=[2, 3], ids="{} workers".format)
def job(request, tmp_path_factory):
    return Job(request.param, tmp_path_factory.mktemp("job"))


@functools.cache
def outcome_alone(name):
    return outcome(SAME_AS_ALONE[name](alone))


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def assert_identical(results):
    for other in results[1:]:
        assert_close(other, results[0], tolerance=0)


@pytest.mark.parametrize("name", SAME_AS_ALONE)
def test_weights_and_history_are_those_of_one_process(job, name):
    assert_identical(job[name])
    assert_close(job[name][0], outcome_alone(name))


@pytest.mark.parametrize("name", SAME_AS_ALONE)
def test_compiled_workers_give_the_result_of_one_process(job, name):
    outcomes, runs = zip(*job[f"compiled {name}"], strict=True)
    assert_identical(outcomes)
    assert_close(outcomes[0], outcome_alone(name))
    assert all(runs) or name in ("sparse_gradients", "packed_sequences", "unused_parameters")


@pytest.mark.slow
def test_workers_run_inductors_code(tmp_path):
    (tmp_path / "worker.py").write_text(
        "import warnings, torch\n"
        "from tests.training.distributed_scenarios import LABELS, X, build, outcome\n"
        "warnings.filterwarnings('error', 'compile=True')\n"
        "nets = build(True, compile=True).fit(X, LABELS), build(False).fit(X, LABELS)\n"
        "torch.testing.assert_close(*map(outcome, nets), rtol=0, atol=1e-5)\n"
    )
    process = torchrun(2, tmp_path / "worker.py")
    assert process.returncode == 0, process.stderr


def test_weights_and_history_are_those_of_a_plain_loop(job):
    module = alone().initialize(X, LABELS).module_
    optimizer, losses = torch.optim.SGD(module.parameters(), lr=0.3), []
    inputs, labels, weights = torch.tensor(X), torch.tensor(LABELS), torch.tensor(WEIGHTS).float()
    for _ in range(3):
        total = 0.0
        for x, y, w in zip(inputs.split(19), labels.split(19), weights.split(19), strict=True):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(module(x), y, reduction="none") @ w
            (loss / (len(w) * weights.mean())).backward()
            optimizer.step()
            total += loss.item()
        losses.append(total / WEIGHTS.sum())
    fitted, history = job["sgd_with_two_rows_left"][0]
    assert_close(fitted["module"], module.state_dict())
    assert_close([row["train_loss"] for row in history], losses)


def test_each_row_counts_once_and_all_workers_have_some(job):
    shares = [seen for seen, _ in job["ledger"]]
    assert sorted(sum(shares, [])) == sorted(X[:, 0].tolist())
    assert min(map(len, shares)) >= 0.9 * N_ROWS / job.n_workers


def test_accumulators_fold_over_workers(job):
    for _, (total, n_rows) in job["ledger"]:
        assert (float(total), n_rows) == (pytest.approx(X[:, 0].sum(), abs=1e-4), N_ROWS)


def test_accumulation_exchanges_gradients_only_for_a_step(job):
    main, other = job["gradients"][:2]
    assert [a == b for a, b in zip(main, other, strict=True)] == [False, True, False, True]


def test_every_worker_predicts_every_row_in_order(job):
    net = scenarios.weighted_rows(alone)
    for probabilities, module_type, _ in job["predictions"]:
        np.testing.assert_allclose(probabilities, net.predict_proba(X), atol=1e-5)
        assert module_type is netwrap.MLP
    assert job["predictions"][0][2] == net.score(X, LABELS)


@pytest.mark.parametrize("name", ["unseeded", "gan", "recipes"])
def test_workers_agree_where_they_draw_their_own_random_numbers(job, name):
    assert_identical(job[name])
    assert len(job[name][0][1]) == 3


def test_only_the_main_worker_prints_logs_and_writes(job):
    assert job["writing"] == [None] * job.n_workers
    assert [path.name for path in job.folder.glob("*.pt")] == ["saved-by-0.pt"]
    assert len(re.findall("train_loss", job.process.stdout)) == 1
    assert len(list(job.folder.rglob("*tfevents*"))) == 1
    loaded = alone().load(job.folder / "saved-by-0.pt")
    assert_close(outcome(loaded), outcome(alone().fit(X, LABELS)))


def test_ddp_prints_no_advice(job):
    assert "find_unused_parameters" not in job.process.stderr
    assert "torch.distributed" not in job.process.stderr


def test_a_checkpoint_resumes_under_another_number_of_workers(job):
    unbroken = outcome(alone(max_epochs=6).fit(X, LABELS, WEIGHTS))
    for resumed, n_batches in job["resumed"]:
        assert n_batches == 2 * 4
        assert_close(resumed[1], unbroken[1][:4])
    resumed, n_batches = scenarios.resumed(alone, job.folder, epochs=6)
    assert n_batches == 2 * 4
    assert_close(resumed, unbroken)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("other order", "different data"),
        ("other count", "different data"),
        ("other X_val", "different data"),
        ("other shapes", "different shapes"),
        ("other epochs", "from epoch 0 to 2, but worker 1 from 0 to 3"),
        ("own sharding", "DistributedSampler"),
        ("one NaN loss", "training loss is nan"),
    ],
)
def test_all_workers_refuse_together(job, name, message):
    for errors in job["refusals"]:
        assert message in str(errors[name])


def test_without_a_launcher_the_error_shows_the_command(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr("sys.argv", ["some/where/fit_all.py"])
    with pytest.raises(RuntimeError, match=r"torchrun .*--nproc-per-node=2 fit_all\.py"):
        scenarios.build(True).fit(X, LABELS)


@pytest.mark.slow
def test_two_nodes_give_the_result_of_one_process(tmp_path):
    port = free_port()

    def node(rank):
        place = "--nnodes=2", f"--node-rank={rank}"
        return torchrun(1, *place, "-m", scenarios.__name__, tmp_path, port=port)

    with ThreadPoolExecutor(2) as pool:
        main, other = pool.map(node, range(2))
    assert (main.returncode, other.returncode) == (0, 0), main.stderr + other.stderr
    assert "train_loss" in main.stdout and "train_loss" not in other.stdout
    for results in read_results(tmp_path, 2):
        for name in SAME_AS_ALONE:
            assert_close(results[name], outcome_alone(name))


def test_a_restart_after_a_killed_worker_gives_the_unbroken_result(tmp_path):
    process = torchrun(2, "-m", "tests.training.distributed_crash", tmp_path, restarts=1)
    assert process.returncode == 0, process.stderr
    for (restarted, resumed_at), (unbroken, started_at) in read_results(tmp_path, 2):
        assert (resumed_at, started_at) == (3, 1)
        assert_identical([unbroken, restarted])


@pytest.mark.slow
def test_a_killed_worker_fails_the_job(tmp_path):
    process = torchrun(2, "-m", "tests.training.distributed_crash", tmp_path)
    assert process.returncode != 0
    assert "SIGKILL" in process.stderr
    assert not list(tmp_path.glob("*.pickle"))


@pytest.mark.slow
def test_the_example_runs(tmp_path):
    process = torchrun(2, ROOT / "examples" / "distributed.py", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    (accuracy,) = re.findall(r"Test accuracy: ([\d.]+)", process.stdout)
    assert float(accuracy) > 0.95
