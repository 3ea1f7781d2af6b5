"""Sources and the cache at URLs. The judge of a build from a store is the same build from a folder."""

import itertools
import json
import os
import sys
import tempfile
import threading

import pytest
import torch
from conftest import Project
from object_store import KEY, SECRET, Hub, Reply, contents
from safetensors.torch import save_file

import ckptbuild
from ckptbuild.errors import InputChanged
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.remote import aws
from ckptbuild.tensors import kernels
from ckptbuild.tensors.kernels.pytorch import TorchBackend

MIB = 1 << 20
STEPS = (100, 200, 300)
_numbers = itertools.count()
pytestmark = pytest.mark.usefixtures("proxy")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run of three checkpoints in each of several forms."""
    root = tmp_path_factory.mktemp("runs")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(*sides) for sides in ((1024, 768), (768, 256), (256, 64))))
    model.append(torch.nn.BatchNorm1d(64))
    adam = torch.optim.Adam(model.parameters())
    for name in ("torch", "safetensors", *(f"folders/checkpoint-{step}" for step in STEPS)):
        (root / name).mkdir(parents=True)
    for step in STEPS:
        model(torch.randn(4, 1024)).square().sum().backward()
        adam.step()
        state, folder = model.state_dict(), root / f"folders/checkpoint-{step}"
        torch.save({"model": state, "optimizer": adam.state_dict(), "step": step}, root / f"torch/step={step}.pt")
        save_file(state, root / f"safetensors/step-{step}.safetensors")
        places = {name: f"model-0000{1 if name.startswith('0') else 2}-of-00002.safetensors" for name in state}
        for shard in set(places.values()):
            save_file({name: state[name] for name in state if places[name] == shard}, folder / shard, {"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        (folder / "config.json").write_text('{"model_type": "toy"}')
    return root


def averaging(project, source, options=""):
    project.manifest(f"""
        sources: {{run: '{source}'}}
        averages:
          mean: {{from: run, {options}}}
    """)


def built(project, source, options="", *arguments):
    averaging(project, source, options)
    return contents(project / project.build(*arguments)["mean"]["output"])


@pytest.fixture
def local(tmp_path):
    """The bytes of a build from a folder."""
    return lambda source, options="": built(Project(tmp_path / f"local-{next(_numbers)}"), source, options)


@pytest.mark.parametrize("form", ["torch", "safetensors", "folders"])
def test_a_bucket_gives_the_local_bytes_and_a_no_op_only_lists(form, runs, bucket, project, local, proxy):
    bucket.fill("run", runs / form)
    assert built(project, f"{bucket.url}/run") == local(runs / form)
    proxy.reset()
    assert project.states() == {"mean": "fresh"}
    assert all(request.is_listing for request in proxy.requests)
    assert len(proxy.requests) == (4 if form == "folders" else 1)


@pytest.mark.parametrize("keys", ["method: ties, density: 0.3", "method: model_stock"])
def test_a_merge_fetches_its_inputs_once(keys, runs, bucket, project, local, proxy):
    bucket.fill("run", runs / "safetensors")
    options = f"{keys}, last: 2, copy: running_var, base: '{{}}/step-100.safetensors'"
    merged = built(project, f"{bucket.url}/run", options.format(f"{bucket.url}/run"))
    assert merged == local(runs / "safetensors", options.format(runs / "safetensors"))
    assert sum(len(request.span) for request in proxy.requests) < 1.3 * 3 * len(merged[""])


def test_a_merge_of_many_tensors_on_a_gpu_keeps_few_files_open(bucket, project, proxy, monkeypatch):
    """A batch passes over all of its tensors before it writes any."""
    base = {f"{layer}.weight": torch.randn(100) for layer in range(100)}
    for name in ("base", "run/step-1", "run/step-2"):
        save_file({key: value + 0.05 * torch.randn(100) for key, value in base.items()}, project / "model.safetensors")
        bucket.put(f"{name}.safetensors", (project / "model.safetensors").read_bytes())
    files, counts, make = [], [], tempfile.TemporaryFile

    def counted(*args, **options):
        files.append(make(*args, **options))
        counts.append(sum(not file.closed for file in files))
        return files[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", counted)
    monkeypatch.setattr(kernels, "gpu", {"cuda": TorchBackend("cpu")}.get)
    options = f"method: ties, density: 0.3, base: '{bucket.url}/base.safetensors'"
    on_gpu = built(project, f"{bucket.url}/run", options, "--device", "cuda")
    assert max(counts) <= 32 and all(file.closed for file in files)
    assert on_gpu == built(project, f"{bucket.url}/run", options, "--force")


def test_unrelated_models_are_refused_from_a_small_sample(bucket, project, proxy):
    for name in "ab":
        save_file({f"{layer}.weight": torch.randn(1024, 1024) for layer in range(4)}, project / "model.safetensors")
        bucket.put(f"{name}/model.safetensors", (project / "model.safetensors").read_bytes())
    inputs = (f"{bucket.url}/{name}/model.safetensors" for name in "ab")
    assert "unrelated" in project.run("average", *inputs, "-o", "soup.pt", code=1).err
    assert 0 < sum(len(request.span) for request in proxy.requests) < 2 * MIB


def test_a_whole_bucket_is_a_source_and_no_other_is_asked_for(runs, bucket, project, local, proxy):
    bucket.fill("", runs / "safetensors")
    assert built(project, f"{bucket.url}/") == local(runs / "safetensors")
    assert {request.path.split("?")[0].split("/")[1] for request in proxy.requests} == {bucket.name}


@pytest.mark.parametrize("source", ["s3://${env.NAME}/run", "${env.URL}/run/step-*", "${env.URL}/*/*.safetensors"])
def test_a_url_from_the_environment_is_in_no_record_or_message(runs, bucket, project, monkeypatch, source):
    bucket.fill("run", runs / "safetensors")
    monkeypatch.setenv("NAME", bucket.name)
    monkeypatch.setenv("URL", bucket.url)
    averaging(project, source)
    shown = [project.run("--cache", "cache", "--summary", "summary.md", "-v"), project.run("report", "-o", "page.html")]
    assert project.states() == {"mean": "fresh"}
    bucket.put("run/step-200.safetensors", b"damaged")
    shown += [project.run(flag, code=1) for flag in ("-v", "--json")]
    files = [project / "ckptbuild.lock", project / "summary.md", project / "page.html", *project.root.glob("*/v1/r*/*")]
    assert not [text for text in (*map(str, shown), *(file.read_text() for file in files)) if bucket.name in text]


def test_the_google_client_gives_the_local_bytes(runs, bucket, project, local):
    """Google's XML interface lists and reads as S3 does."""
    bucket.fill("run", runs / "safetensors")
    assert built(project, f"gs://{bucket.name}/run") == local(runs / "safetensors")


@pytest.mark.parametrize(
    ("pattern", "steps"),
    [("a/step-*.safetensors", [100, 200, 300]), ("a/step-[12]0?.*", [100, 200]), ("**/*-300.safetensors", [300])],
)
def test_globs(pattern, steps, runs, bucket, project):
    bucket.fill("runs/a", runs / "safetensors")
    bucket.put("runs/a/", b"")  # as a console marks a folder
    bucket.put("runs/a/notes.txt", b"notes")
    averaging(project, f"{bucket.url}/runs/{pattern}")
    paths = [row["path"] for row in project.build()["mean"]["inputs"]]
    assert paths == [f"{bucket.url}/runs/a/step-{step}.safetensors" for step in steps]


@pytest.mark.parametrize("name", ["a b", "100%", "a%20b", "é#1", "x=1&y+2", "[0]{1}*"])
def test_a_key_is_taken_as_typed(name, bucket):
    bucket.put(f"{name}/{name}", b"content")
    assert {key: file.read() for key, file in Entry(bucket.url).files().items()} == {f"{name}/{name}": b"content"}


def test_a_new_or_replaced_object_makes_the_target_stale(runs, bucket, project, local):
    files = contents(runs / "safetensors")
    for name in sorted(files)[:2]:
        bucket.put(f"run/{name}", files[name])
    first = built(project, f"{bucket.url}/run", "last: 2")
    bucket.put("run/step-300.safetensors", files["step-100.safetensors"])
    assert project.build()["mean"]["reasons"] == ["new input step-300.safetensors"]
    bucket.put("run/step-300.safetensors", files["step-300.safetensors"])
    assert built(project, f"{bucket.url}/run", "last: 2") == local(runs / "safetensors", "last: 2") != first


def test_each_look_from_python_is_at_the_present(runs, bucket):
    for name, data in sorted(contents(runs / "safetensors").items()):
        bucket.put(f"run/{name}", data)
        assert ckptbuild.open_checkpoint(f"{bucket.url}/run").path == f"{bucket.url}/run/{name}"


def test_dropped_optimizer_state_is_not_transferred(runs, bucket, project, local, proxy):
    bucket.fill("run", runs / "torch")
    assert built(project, f"{bucket.url}/run", "optimizer: drop") == local(runs / "torch", "optimizer: drop")
    weights = sum(tensor.nbytes for tensor in torch.load(runs / "torch/step=100.pt")["model"].values()) * len(STEPS)
    assert weights <= sum(proxy.sizes) <= 1.1 * weights
    assert len(proxy.requests) < 12 * len(STEPS)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda reply: reply._replace(cut=-1),
        lambda reply: reply._replace(cut=len(reply.body) // 2),
        lambda reply: Reply(503, b"<Error><Code>SlowDown</Code></Error>"),
        lambda reply: Reply(429),
    ],
    ids=["before the reply", "in the body", "503", "429"],
)
def test_every_request_may_fail_twice(spoil, runs, bucket, project, local, proxy):
    def meddle(request, forward):
        tries = sum((other.path, other.span) == (request.path, request.span) for other in proxy.requests)
        return spoil(forward()) if tries <= 2 else forward()

    bucket.fill("run", runs / "safetensors")
    proxy.meddle = meddle
    assert built(project, f"{bucket.url}/run") == local(runs / "safetensors")


def test_a_lasting_fault_names_the_url_and_leaves_no_output(runs, bucket, project, local, proxy):
    bucket.fill("run", runs / "safetensors")
    proxy.meddle = lambda request, forward: forward()._replace(cut=1000 if len(request.span) > MIB // 2 else None)
    averaging(project, f"{bucket.url}/run")
    error = project.failure()
    assert error.startswith(f"{bucket.url}/run/step-") and "still failing" in error
    assert contents(project / "build") == {}
    proxy.meddle = None
    assert built(project, f"{bucket.url}/run") == local(runs / "safetensors")


def test_an_object_replaced_in_mid_read_is_read_anew(runs, bucket, project, local, proxy):
    files, lock, reads = contents(runs / "safetensors"), threading.Lock(), itertools.count()
    bucket.fill("run", runs / "safetensors")
    bucket.put("run/step-200.safetensors", files["step-100.safetensors"])

    def meddle(request, forward):
        with lock:
            if "step-200" in request.path and len(request.span) > MIB // 2 and next(reads) == 0:
                bucket.put("run/step-200.safetensors", files["step-200.safetensors"])
            return forward()

    proxy.meddle = meddle
    assert built(project, f"{bucket.url}/run") == local(runs / "safetensors")
    assert len({r.headers["if-match"] for r in proxy.requests if r.span and "step-200" in r.path}) == 2


@pytest.mark.parametrize("change", ["replaced", "replaced, and the server ignores conditions", "deleted"])
def test_an_open_file_is_one_version(change, bucket, proxy):
    bucket.put("file", bytes(2 * MIB))
    file = Entry(f"{bucket.url}/file").open()
    assert file.read(0, MIB) == bytes(MIB)
    if change == "deleted":
        bucket.client.delete_object(Bucket=bucket.name, Key="file")
    else:
        bucket.put("file", b"x" * 2 * MIB)
    if "ignores" in change:
        proxy.meddle = lambda request, forward: request.headers.pop("if-match") and forward()
    with pytest.raises(InputChanged, match=f"{bucket.url}/file"):
        file.read(MIB, MIB)


def test_the_cache_at_a_url(runs, bucket, project, tmp_path):
    cache, other = ("--cache", f"{bucket.url}/cache"), Project(tmp_path / "other")
    for form in ("folders", "torch"):  # the second is large enough to go up in parts
        expected = built(project, runs / form, "", *cache)
        averaging(other, runs / form)
        (target,) = other.build(*cache).values()
        assert target["state"] == "restored" and contents(other / target["output"]) == expected
    assert len([key for key in bucket.keys() if "/results/" in key]) == 4  # noqa: SIM118
    bucket.put("cache/notes.txt", b"not ours")
    stored = bucket.keys()
    project.run("cache", "prune", "--max-size", "1GB", *cache)
    assert bucket.keys() == stored
    project.run("cache", "prune", "--max-size", "1KB", *cache)
    assert bucket.keys() == ["cache/notes.txt"]


def test_a_cache_that_refuses_writes_does_not_fail_the_build(runs, bucket, project, proxy):
    proxy.meddle = lambda request, forward: forward() if request.method == "GET" else Reply(403)
    averaging(project, runs / "safetensors")
    assert f"not stored in the cache ({bucket.url}/v1/files/" in project.run("--cache", bucket.url).err


def test_a_policy_may_allow_only_the_run(runs, bucket, project, local, proxy):
    bucket.fill("team/run", runs / "folders")
    proxy.meddle = lambda request, forward: forward() if "run" in request.path else Reply(403)
    assert built(project, f"{bucket.url}/team/run") == local(runs / "folders")


def test_numbered_folders_are_listed_side_by_side(runs, bucket, proxy):
    together = threading.Barrier(len(STEPS), timeout=20)

    def meddle(request, forward):
        if "checkpoint-" in request.path:
            together.wait()
        return forward()

    bucket.fill("run", runs / "folders")
    proxy.meddle = meddle
    assert len(Entry(f"{bucket.url}/run").files()) == 4 * len(STEPS)


def test_a_profile_gives_the_keys_the_region_and_the_endpoint(bucket, proxy, monkeypatch, tmp_path):
    (tmp_path / "config").write_text(f"[profile lab]\nregion = eu-north-1\nendpoint_url = {proxy.url}\n")
    (tmp_path / "credentials").write_text("[lab]\naws_access_key_id = LABKEY\naws_secret_access_key = dummy\n")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert aws.settings(bucket.name)["endpoint"] == proxy.url  # before any request could go elsewhere
    assert Entry(bucket.url).names() == []
    signature = proxy.requests[0].headers["authorization"]
    assert "Credential=LABKEY/" in signature and "/eu-north-1/" in signature


def test_a_failed_sign_in_names_the_url(project, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    averaging(project, "s3://bucket/run")
    assert project.failure().startswith("s3://bucket: cannot sign in (ProfileNotFound)")


def test_without_credentials_requests_are_anonymous(bucket, proxy, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert Entry(bucket.url).names() == []
    assert "authorization" not in proxy.requests[0].headers


@pytest.mark.parametrize(("status", "listings"), [(403, True), (403, False), (500, False)])
def test_no_secret_reaches_a_message_or_a_file(status, listings, runs, bucket, project, proxy):
    bucket.fill("run", runs / "safetensors")
    averaging(project, f"{bucket.url}/run")
    said = [*project.run("-v", "--cache", f"{bucket.url}/cache")[1:]]
    refusal = Reply(status, f"<Error><Code>No</Code><Message>{KEY} {SECRET}</Message></Error>".encode())
    proxy.meddle = lambda request, forward: forward() if request.is_listing and not listings else refusal
    said += project.run("-v", "-B", code=1)[1:]
    assert f"({status} No)" in "".join(said) and f"{bucket.url}/run" in "".join(said[2:])
    everything = "".join(said).encode() + b"".join(contents(project.root).values())
    assert KEY.encode() not in everything and SECRET.encode() not in everything


@pytest.mark.parametrize(
    "url", [f"s3://{KEY}:{SECRET}@bucket/run", f"az://box/run?sv=1&sig={SECRET}", "ftp://127.0.0.1/run", "hf://model"]
)
def test_a_url_that_cannot_be_read_is_refused_unseen(url, project, proxy):
    averaging(project, url)
    _, out, err = project.run("-v", code=1)
    assert "not a URL that ckptbuild reads" in out + err and SECRET not in out + err
    assert not proxy.requests


def test_a_missing_bucket_or_object_is_named(bucket, project):
    averaging(project, "s3://absent/run")
    assert project.failure().startswith("s3://absent/run: refused (404 NoSuchBucket)")
    bucket.put("run/step-1.pt", b"")
    averaging(project, f"{bucket.url}/run/step-2.pt")
    assert project.failure() == f"{bucket.url}/run/step-2.pt: no such file or folder; did you mean 'step-1.pt'?"


def test_a_missing_extra_is_one_line(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    averaging(project, "s3://bucket/run")
    assert project.failure().startswith(f"this needs obstore.store; run: {sys.executable} -m pip install ")


def test_a_model_on_the_hub(runs, project, local):
    def run(revision, token=SECRET):
        """In a process of its own, since huggingface_hub reads its settings once."""
        averaging(project, f"hf://lab/model{revision}")
        hub.reset()
        out, err = project.spawn(
            "--json", "-v", env=os.environ | {"HF_ENDPOINT": hub.url, "HF_TOKEN": token}
        ).communicate()
        assert token not in out + err
        return json.loads(out)["targets"][0]

    with Hub() as hub:
        files = contents(runs / "folders")
        hub.commit("main", contents(runs / "folders/checkpoint-100"))
        hub.commit("refs/pr/1", files)
        assert contents(project / run("")["output"]) == local(runs / "folders/checkpoint-100")
        (row,) = json.loads((project / "ckptbuild.lock").read_text())["targets"].popitem()[1]["inputs"]
        assert (row["commit"], row.get("step")) == (hub.revisions["main"], None)
        assert contents(project / run("@refs/pr/1")["output"]) == local(runs / "folders")
        hub.commit("refs/pr/1", dict(files))
        assert run("@refs/pr/1")["state"] == "fresh" and not any(request.span for request in hub.requests)
        save_file({"weight": torch.rand(8 * MIB)}, large := project / "large.safetensors")
        hub.commit("large", {"model.safetensors": large.read_bytes()})
        assert contents(project / run("@large/model.safetensors")["output"]) == local(large)
        assert not any("authorization" in request.headers for request in hub.files.requests)
        assert run("@v2")["error"].startswith("hf://lab/model@v2: refused (404)")
        assert run("@main", "another-dummy")["error"].startswith("hf://lab/model@main: refused (401)")
