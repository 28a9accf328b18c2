"""The manifests, before a real kube-apiserver. No pod can run without a container engine."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import (
    ROOT,
    background,
    counter,
    etcd,
    fetch,
    free_address,
    run,
    service,
    shardwell,
    wait_for,
)

import shardwell as sw

VARIANTS = sorted(it.name for it in (ROOT / "deploy/kubernetes").iterdir())


@pytest.fixture(scope="module")
def kubectl():
    server, client = service("kube-apiserver"), service("kubectl")
    with tempfile.TemporaryDirectory() as name, etcd(folder := Path(name)) as store:
        key, address = folder / "key.pem", free_address()
        assert run(service("openssl"), "genrsa", "-out", key, 2048).returncode == 0
        (folder / "tokens").write_text("secret,admin,admin,system:masters\n")
        flags = {
            "etcd-servers": store.url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": address.split(":")[1],
            "cert-dir": folder,
            "token-auth-file": folder / "tokens",
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.0.0.0/24",
            "service-account-issuer": "https://127.0.0.1",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
        }
        command = [client, f"--server=https://{address}", "--token=secret", f"--cache-dir={folder}"]

        def kubectl(*arguments):
            trust = f"--certificate-authority={folder}/apiserver.crt"
            return run(*command, trust, *arguments, env={"KUBECONFIG": str(folder / "none")})

        arguments = (f"--{name}={value}" for name, value in flags.items())
        with background(server, *arguments, stderr=subprocess.DEVNULL):
            wait_for(lambda: kubectl("get", "namespace", "default").returncode == 0, pause=0.5)
            yield kubectl


@pytest.fixture
def manifests(tmp_path):
    copy = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "kubernetes")
    (copy / "base/token").write_text("secret")
    return copy


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_server_side_dry_run_accepts_them(kubectl, manifests, variant):
    done = kubectl("apply", "--dry-run=server", "-k", manifests / variant, "-o", "json")
    assert (done.returncode, done.stderr) == (0, "")
    found = {it["kind"]: it for it in json.loads(done.stdout)["items"]}
    servers, job = found["StatefulSet"]["spec"], found["Job"]["spec"]

    def variables(spec):
        return {it["name"]: it for it in spec["template"]["spec"]["containers"][0]["env"]}

    for spec in (servers, job):
        secret = variables(spec)["SHARDWELL_TOKEN"]["valueFrom"]["secretKeyRef"]
        assert secret["name"] == found["Secret"]["metadata"]["name"]
    assert (
        variables(job)["WORLD_SIZE"]["value"] == str(job["completions"]) == str(job["parallelism"])
    )
    assert variables(servers)["SERVERS"]["value"] == str(servers["replicas"])


def test_the_dry_run_can_fail(kubectl, manifests):
    path = manifests / "base/servers.yaml"
    path.write_text(
        path.read_text().replace("matchLabels: {app: shardwell}", "matchLabels: {a: b}")
    )
    done = kubectl("apply", "--dry-run=server", "-k", path.parent)
    assert (done.returncode, "selector" in done.stderr) == (1, True)


def test_the_replicated_servers_have_a_budget_and_a_command_that_runs(
    manifests, kubectl, serve, tmp_path
):
    done = kubectl("apply", "--dry-run=server", "-k", manifests / "replicated", "-o", "json")
    found = {it["kind"]: it["spec"] for it in json.loads(done.stdout)["items"] if "spec" in it}
    assert found["PodDisruptionBudget"]["selector"] == found["StatefulSet"]["selector"]
    command = found["StatefulSet"]["template"]["spec"]["containers"][0]["command"]
    with etcd(tmp_path) as store:
        flags = (word.replace("$(SERVERS)", "3") for word in command[2:])
        server = serve(*flags, env={"SHARDWELL_ETCD": store.url})
        assert "replicas: 2" in shardwell("status", "--address", server.address).stdout


def test_the_base_servers_form_again_after_pod_0_and_their_probes_say_so(
    manifests, kubectl, serve, tmp_path
):
    done = kubectl("apply", "--dry-run=server", "-k", manifests / "base", "-o", "json")
    found = {it["kind"]: it["spec"] for it in json.loads(done.stdout)["items"] if "spec" in it}
    [container] = found["StatefulSet"]["template"]["spec"]["containers"]
    [mount], [claim] = container["volumeMounts"], found["StatefulSet"]["volumeClaimTemplates"]
    data = next(it["value"] for it in container["env"] if it["name"] == "SHARDWELL_DATA")
    assert (mount["name"], mount["mountPath"]) == (
        claim["metadata"]["name"],
        str(Path(data).parent),
    )
    addresses = [free_address() for _ in range(2)]

    def pod(index):
        # The pod's script, made to print the server's flags.
        script = container["command"][2].replace("exec shardwell serve", "exec echo")
        flags = run("sh", "-c", script, env={"INDEX": str(index), "SERVERS": "2"}).stdout
        flags = flags.replace("shardwell-0.shardwell:7470", addresses[0]).split()
        env = {"SHARDWELL_DATA": f"{tmp_path}/{index}{data}"}
        return serve(*flags, "--http", "127.0.0.1:0", listen=addresses[index], env=env)

    def probe(server, kind):
        return fetch(server.page + container[kind]["httpGet"]["path"])[0]

    pods = [pod(0), pod(1)]
    with sw.connect(addresses[0]) as cluster:
        counter(cluster).assign(range(100), [[1]] * 100)
        for gone, other in (0, 1), (1, 0):
            pods[gone].kill()
            wait_for(lambda: probe(pods[other], "readinessProbe") == 503)  # noqa: B023
            assert probe(pods[other], "livenessProbe") == 200
            pods[gone] = pod(gone)
            wait_for(lambda: all(probe(it, "readinessProbe") == 200 for it in pods))
        assert counter(cluster).pull(range(100)).sum() == 100


def test_the_followers_are_ready_once_they_have_the_tables(manifests, kubectl, serve):
    done = kubectl("apply", "--dry-run=server", "-k", manifests / "followers", "-o", "json")
    found = {it["metadata"]["name"]: it.get("spec") for it in json.loads(done.stdout)["items"]}
    pod = found["shardwell-follower"]["template"]
    assert found["shardwell-followers"]["selector"] == pod["metadata"]["labels"]
    [container] = pod["spec"]["containers"]
    env = {it["name"]: it["value"] for it in container["env"] if "value" in it}
    ports = {int(it.split(":")[1]) for it in env.values()}
    assert {it["port"] for it in found["shardwell-followers"]["ports"]} < ports

    source = serve("--in-memory")
    token = shardwell("token", "create", "followers", "--follower", "--address", source.address)
    env = dict.fromkeys(env, "127.0.0.1:0") | {"SHARDWELL_TOKEN": token.stdout.strip()}
    flags = (word.replace("shardwell:7470", source.address) for word in container["command"][2:])
    follower = serve(*flags, "--http", "127.0.0.1:0", env=env)
    ready = follower.page + container["readinessProbe"]["httpGet"]["path"]
    wait_for(lambda: fetch(ready)[0] == 200)
    assert "Redis" in follower.process.stdout.readline()
