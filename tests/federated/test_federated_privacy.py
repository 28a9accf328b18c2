"""Differential privacy, with Google's `dp-accounting` as the oracle for epsilon."""

import html
import struct

import dp_accounting as dp
import numpy as np
import pytest
from browser import chromium
from federating import adding, clients
from proxy import Proxy
from scipy import stats
from support import fetch, free_address

import shardwell as sw
from shardwell import federated as fl

W = {"w": [0.0]}
BOTH = pytest.mark.parametrize(
    "options", [{}, {"secure": fl.SecureAggregation(2)}], ids=["alone", "secure"]
)


def oracle(releases, delta=1e-5):
    accountant = dp.rdp.RdpAccountant()
    for rate, noise, count in releases:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), count)
    return pytest.approx(accountant.get_epsilon(delta), rel=0.01)


@pytest.mark.parametrize(
    ("each", "noise", "rounds", "delta"),
    [
        (40, 1, 3, 1e-5),
        (40, 30, 2, 1e-3),
        (4, 1.1, 60, 1e-5),
        (1, 0.6, 40, 1e-7),
        (20, 4, 9, 1e-5),
        (12, 0.8, 30, 1e-4),
    ],
)
def test_epsilon_is_dp_accountings(each, noise, rounds, delta):
    privacy = fl.Privacy(noise, 1, delta)
    done = fl.simulate(
        adding(1), W, clients=40, clients_per_round=each, rounds=rounds, privacy=privacy
    )
    assert done.epsilon == done.rounds[-1].epsilon == oracle([(each / 40, noise, rounds)], delta)
    assert done.rounds[0].epsilon == oracle([(each / 40, noise, 1)], delta)


def test_the_draw_is_poissons_and_a_round_without_clients_counts():
    def sizes():
        done = fl.simulate(
            adding(1),
            W,
            clients=10,
            clients_per_round=2,
            rounds=300,
            privacy=fl.Privacy(0, 1, 1e-5),
        )
        counts = [len(it.counted) for it in done.rounds]
        assert (done.model["w"], done.epsilon) == (pytest.approx(sum(counts) / 2, rel=1e-4), np.inf)
        return counts

    first = sizes()
    assert (0 in first, np.mean(first), np.var(first)) == (
        True,
        pytest.approx(2, abs=0.4),
        pytest.approx(1.6, abs=0.8),
    )
    assert first != sizes()


@pytest.mark.parametrize(
    "options",
    [{"selector": fl.Random()}, {"min_clients": 2}, {"secure": fl.SecureAggregation(2)}],
    ids=str,
)
def test_a_choice_that_is_known_or_repeated_earns_nothing(options):
    done = fl.simulate(
        adding(1),
        W,
        clients=9,
        clients_per_round=2,
        rounds=4,
        privacy=fl.Privacy(2, 1, 1e-5),
        **options,
    )
    assert ([len(it.joined) for it in done.rounds], done.epsilon) == ([2] * 4, oracle([(1, 2, 4)]))


@BOTH
@pytest.mark.parametrize(("quantile", "share"), [(None, 1), (0.5, 0.9)])
def test_the_noise_is_gaussian_new_and_on_buffers_too(options, quantile, share):
    initial = {
        "w": np.zeros(100_000, "f4"),
        "bn.running_mean": np.zeros(100_000, "f4"),
        "running_var": np.ones(99, "f4"),
    }
    privacy = fl.Privacy(3, 2, 1e-5, clip_quantile=quantile)
    first, second = (
        fl.simulate(
            lambda task: task.submit(task.model, 9),
            initial,
            clients=4,
            rounds=1,
            privacy=privacy,
            **options,
        ).model
        for _ in "12"
    )
    for name in ("w", "bn.running_mean"):
        assert stats.kstest(first[name] / (3 * 2 / 4 / share**0.5), "norm").pvalue > 1e-7
    assert (abs(np.corrcoef(first["w"], second["w"])[0, 1]) < 0.02, first["running_var"].min()) == (
        True,
        0.5,
    )


@BOTH
def test_no_client_moves_more_than_the_norm_and_nothing_else_is_told(hub, options):
    def work(task):
        far = 100 if task.client == "a" else 0
        task.submit(
            {"w": [3 * far], "running_mean": [4 * far], "n": 10**6}, 0x7A7A7A, {"loss": 0.123}
        )

    with hub.connect() as cluster, Proxy(hub.address) as proxy:
        initial, privacy = {**W, "running_mean": [0.0], "n": 7}, fl.Privacy(0, 10, 1e-5)
        federation = cluster.federation(
            "f", initial, rounds=1, clients_per_round=2, privacy=privacy, **options
        )
        with clients(proxy.address, federation, dict.fromkeys("ab", work)):
            [round] = federation.rounds()
            assert federation.model() == {
                "w": pytest.approx(3),
                "running_mean": pytest.approx(4),
                "n": 7,
            }
            assert cluster.status()["federations"][0]["history"][0]["loss"] is None
    assert (round.metrics, round.results, round.examples) == ({}, {}, None)
    assert [
        it for it in (b"loss", struct.pack("<d", 0.123), b"\xfa\xf4\xe9\x03") if it in proxy.sent
    ] == []


@BOTH
def test_the_norm_adapts_to_a_quantile(options):
    def client(task):
        task.submit({"w": task.model["w"] + 1 + int(task.client)}, 1)

    norms, privacy = [], fl.Privacy(0.01, 0.5, 1e-5, clip_quantile=0.75, clip_lr=0.5)
    fl.simulate(
        client,
        W,
        clients=8,
        rounds=50,
        privacy=privacy,
        on_round=lambda _, it: norms.append(it.clip_norm),
        **options,
    )
    assert 5.5 < np.median(norms[25:]) < 7.5


@BOTH
def test_an_evaluation_is_bounded_noisy_and_counted(hub, options):
    def work(task):
        task.score(ord(task.client), {"m": {"a": 99, "b": np.nan, "c": 0}[task.client], "other": 1})

    with hub.connect() as cluster:
        federation = cluster.federation(
            "f", W, rounds=1, clients_per_round=3, privacy=fl.Privacy(0.1, 1, 1e-5), **options
        )
        with clients(hub.address, federation, dict.fromkeys("abc", work)):
            with pytest.raises(sw.InvalidInputError, match="needs its metrics' bounds"):
                federation.evaluate()
            all = [federation.evaluate(bounds={"m": (0, 6)}) for _ in range(60)]
            federation.evaluate(bounds={"m": (0, 6)}, noise_multiplier=5)
            assert federation.releases == [(1, 0.1, 60), (1, 5, 1)]
            assert federation.epsilon == oracle(federation.releases)
    means = [it.metrics.pop("m") for it in all]
    assert (np.mean(means), np.std(means)) == (
        pytest.approx(3, abs=0.07),
        pytest.approx(0.1, abs=0.05),
    )
    assert (all[0].metrics, all[0].results) == ({}, {})


def test_epsilon_survives_restarts_and_ends_the_run(serve, tmp_path):
    address, privacy = free_address(), fl.Privacy(4, 1, 1e-5, max_epsilon=2.5)
    flags = "--data", tmp_path / "data", "--storage", tmp_path, "--http", "127.0.0.1:0"
    server, cluster = serve(*flags, listen=address), sw.connect(address)
    federation = cluster.federation(
        "f", W, rounds=99, clients_per_round=2, privacy=privacy, checkpoint=tmp_path / "run"
    )

    def work(task):
        task.score(1, {"<b>": 1}) if task.is_evaluation else adding(1)(task)

    with clients(address, federation, dict.fromkeys("ab", work)):
        next(federation.rounds())
        federation.evaluate(bounds={"<b>": (0, 1)})
        server.kill()
        server = serve(*flags, listen=address)
        assert federation.epsilon == oracle([(1, 4, 2)])
        assert [it.number for it in federation.rounds(finish=False)] == [2, 3, 4]
        assert 2.5 > federation.epsilon == oracle([(1, 4, 5)])
        with pytest.raises(sw.InvalidInputError, match=r"over max_epsilon=2\.5"):
            federation.evaluate(bounds={"<b>": (0, 1)})
        page = chromium(server.page, "--dump-dom", "--virtual-time-budget=3000")
        assert f"epsilon {federation.epsilon:.3f} of 2.5" in page
        assert f"Evaluation: {html.escape('<b>')}" in page
        assert (
            'shardwell_federation_epsilon{federation="f"} 2.4' in fetch(f"{server.page}/metrics")[1]
        )
    again = cluster.federation("f", W, checkpoint=tmp_path / "run")
    assert (list(again.rounds()), again.releases) == ([], [(1, 4, 5)])
    again.close()
    with pytest.raises(sw.InvalidInputError, match="cannot be turned on or off"):
        cluster.federation("f", W, checkpoint=tmp_path / "run", privacy=None)


@BOTH
def test_unsound_numbers_do_not_decide_whether_a_round_is_released(options, caplog):
    def client(task):
        is_sound = task.client == "0"
        task.submit({"w": [4 if is_sound else np.nan]}, int(is_sound), {"m": 1e300})

    privacy = fl.Privacy(0, 10, 1e-5)
    done = fl.simulate(client, W, clients=2, min_clients=2, rounds=1, privacy=privacy, **options)
    assert (done.model["w"], len(done.rounds[0].counted)) == (pytest.approx(2), 2)
    assert "was sent as no change" in caplog.text


@BOTH
def test_an_update_of_no_change_has_no_say_in_the_norm(options):
    norms, privacy = [], fl.Privacy(0, 1, 1e-5, clip_quantile=0.5, clip_lr=1)
    fl.simulate(
        adding(0),
        W,
        clients=40,
        rounds=1,
        privacy=privacy,
        on_round=lambda _, it: norms.append(it.clip_norm),
        **options,
    )
    assert norms[0] > 0.74  # With 40 votes for a lower one, it would be 0.61.


def test_the_scale_of_a_drawn_round_does_not_tell_who_was_there(hub):
    with hub.connect() as cluster:
        privacy = fl.Privacy(0, 1, 1e-5)
        federation = cluster.federation(
            "f", W, rounds=1, clients_per_round=9, deadline=1, privacy=privacy
        )
        for absent in "fghij":
            federation.enroll(absent)
        with clients(hub.address, federation, dict.fromkeys("abcde", adding(1))):
            [round] = federation.rounds()
            assert federation.model()["w"] == pytest.approx(len(round.counted) / 9)
            with pytest.raises(sw.InvalidInputError, match="Oort needs"):
                cluster.federation("f", selector=fl.Oort())


def test_an_old_handle_resumes_with_the_latest_settings(serve, tmp_path):
    address, flags = free_address(), ("--in-memory", "--storage", tmp_path)
    server, cluster = serve(*flags, listen=address), sw.connect(address)
    options = {"rounds": 1, "clients_per_round": 1, "checkpoint": tmp_path / "run"}
    old = cluster.federation("f", W, privacy=fl.Privacy(1, 1, 1e-5), **options)
    cluster.federation("f", W, privacy=fl.Privacy(7, 1, 1e-5))
    server.kill()
    serve(*flags, listen=address)
    with clients(address, old, {"a": adding(1)}):
        assert (len(list(old.rounds())), old.releases) == (1, [(1, 7, 1)])


def test_new_numbers_keep_the_cap(single):
    privacy = fl.Privacy(1, 1, 1e-5, max_epsilon=0.1)
    single.federation("f", W, rounds=1, clients_per_round=1, privacy=privacy).enroll("a")
    with pytest.raises(sw.InvalidInputError, match=r"over max_epsilon=0\.1"):
        next(single.federation("f", W, privacy=fl.Privacy(2, 1, 1e-5)).rounds())


def test_a_bug_of_the_clients_does_not_spend_the_budget():
    options = {"clients": 8, "clients_per_round": 4, "privacy": fl.Privacy(1, 1, 1e-5)}
    with pytest.raises(sw.UnavailableError, match="every update of 3 rounds was refused"):
        fl.simulate(lambda task: task.submit({"typo": [1.0]}, 1), W, rounds=99, **options)
