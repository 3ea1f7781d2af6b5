"""Stores as they behave: limits, outages, and keys that expire."""

import hashlib
import json
import os
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import obstore  # noqa: F401
import pytest
from conftest import Project
from huggingface_hub import constants
from object_store import KEY, SECRET, Hub, Reply, Server
from safetensors.numpy import load_file, save

from ckptbuild.api.watching import watch
from ckptbuild.engine.outcome import Listener
from ckptbuild.engine.target import Settings
from ckptbuild.manifest.load import load
from ckptbuild.storage import remote
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.remote import buckets, faults

MIB = 1 << 20


def weights(value, count=4):
    return save({"w": np.full(count, value, "f4")})


class Store(Server):
    """Lists and reads `objects` as the bucket `lab`. `refuse(request)` may answer in its place."""

    def __init__(self):
        super().__init__()
        self.objects, self.refuse = {}, lambda request, body: None

    def answer(self, request, body):
        if reply := self.refuse(request, body):
            return reply
        url = urlsplit(request.path)
        if request.is_listing:
            return Reply(200, self.listing(parse_qs(url.query).get("prefix", [""])[0]).encode())
        data, span = self.objects[unquote(url.path).removeprefix("/lab")[1:]], request.span
        extent = f"bytes {span.start}-{span.stop - 1}/{len(data)}"
        headers = ("ETag", tag(data)), ("Content-Range", extent), ("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        return Reply(206, data[span.start : span.stop], headers)

    def listing(self, prefix):
        rows = {}
        for key, data in self.objects.items():
            if key.startswith(prefix):
                name, slash, _ = key[len(prefix) :].partition("/")
                facts = (
                    f"<Size>{len(data)}</Size><ETag>{tag(data)}</ETag><LastModified>2026-01-01T00:00:00Z</LastModified>"
                )
                folder = f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
                rows[name] = folder if slash else f"<Contents><Key>{key}</Key>{facts}</Contents>"
        return f"<ListBucketResult>{''.join(sorted(rows.values()))}</ListBucketResult>"

    @property
    def sent(self):
        return sum(len(request.span) for request in self.requests)


def tag(data):
    return f'"{hashlib.sha1(data).hexdigest()}"'


@pytest.fixture(autouse=True)
def store(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "HF_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(remote, "_stores", {})
    monkeypatch.setattr(faults, "PAUSES", (0.01,) * len(faults.PAUSES))
    monkeypatch.setitem(buckets.RETRY, "max_retries", 0)
    with Store() as store:
        settings = {
            "AWS_ENDPOINT_URL": store.url,
            "GOOGLE_BASE_URL": store.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": tmp_path / "config",
            "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials",
            "HOME": tmp_path,
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        store.objects = {f"run/step-{step}.safetensors": weights(step) for step in (1, 2, 3)}
        yield store


@pytest.fixture
def hub(monkeypatch):
    with Hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setenv("HF_TOKEN", SECRET)
        hub.commit("main", {"model.safetensors": weights(1, 4 * MIB), "config.json": b"{}"})
        yield hub


def averaging(project, source="s3://lab/run", options=""):
    project.manifest(f"""
        sources: {{run: '{source}'}}
        averages:
          mean: {{from: run, output: mean.safetensors, {options}}}
    """)
    return project


def mean(project):
    return load_file(project / "mean.safetensors")["w"][0]


def resolves(hub):
    return sorted(request.path for request in hub.requests if "/resolve/" in request.path)


def test_the_hub_resolves_each_file_once_at_the_commit_that_the_lock_records(project, hub):
    averaging(project, "hf://lab/model").build()
    commit = hub.revisions["main"]
    assert resolves(hub) == [f"/lab/model/resolve/{commit}/{name}" for name in ("config.json", "model.safetensors")]
    assert len(hub.files.requests) > 2 and mean(project) == 1
    assert not any("authorization" in request.headers for request in hub.files.requests)
    assert commit in (project / "ckptbuild.lock").read_text()
    assert sum("/tree/" in request.path for request in hub.requests) == 1


def test_an_expired_address_is_resolved_once_more(hub):
    file = Entry("hf://lab/model/model.safetensors").open()
    file.read(0, MIB)
    hub.files.signed.clear()
    file.expect(0, file.size)
    assert file.read(0, file.size) == weights(1, 4 * MIB)
    assert len(resolves(hub)) == 2


@pytest.mark.parametrize("path", ["/revision/", "/resolve/"])
@pytest.mark.parametrize("header", [("RateLimit", '"resolvers";r=0;t=240'), ("Retry-After", "240")])
def test_a_429_is_waited_out_as_told(path, header, project, hub, monkeypatch):
    waits, answer = [], hub.answer
    monkeypatch.setattr(faults, "_wait", waits.append)
    hub.answer = lambda r, body: (
        Reply(429, headers=(header,)) if path in r.path and sum(waits) < 240 else answer(r, body)
    )
    averaging(project, "hf://lab/model").build()
    assert [round(wait) for wait in waits] == [240]


def test_a_429_for_hours_fails_at_once(project, hub):
    hub.answer = lambda request, body: Reply(429, headers=(("Retry-After", "7200"),))
    assert "allows no request for 7,200 s" in averaging(project, "hf://lab/model").failure()


def test_a_profile_may_put_the_bucket_in_the_host_name(store, project, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{store.server_port}")
    monkeypatch.setenv("HTTP_PROXY", store.url)  # so that no name is looked up
    averaging(project).build()
    assert {request.headers["host"] for request in store.requests} == {f"lab.localhost:{store.server_port}"}
    assert mean(project) == 2


def test_aws_login(store, project, monkeypatch, tmp_path):
    session = "arn:aws:iam::000000000000:user/dummy"
    (tmp_path / "config").write_text(f"[default]\nlogin_session = {session}\nregion = us-east-1\n")
    keys = {"accessKeyId": KEY, "secretAccessKey": SECRET, "sessionToken": "login", "accountId": "0"}
    token = {"accessToken": keys | {"expiresAt": "2999-01-01T00:00:00Z"}, "refreshToken": "", "clientId": ""}
    (tmp_path / f"{hashlib.sha256(session.encode()).hexdigest()}.json").write_text(json.dumps(token | {"dpopKey": ""}))
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))
    averaging(project).build()
    assert {request.headers["x-amz-security-token"] for request in store.requests} == {"login"}


def test_googles_external_account(store, project, monkeypatch, tmp_path):
    def exchange(request, body):
        if request.path == "/token" and b"subject_token=from-the-runner" in body:
            return Reply(200, json.dumps({"access_token": "exchanged", "expires_in": 3600}).encode())
        return None if request.headers.get("authorization") == "Bearer exchanged" else Reply(401)

    account = {
        "type": "external_account",
        "audience": "dummy",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{store.url}/token",
        "credential_source": {"file": str(tmp_path / "subject")},
    }
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    store.refuse = exchange
    assert averaging(project, "gs://lab/run").failure().startswith("gs://lab: cannot sign in")
    (tmp_path / "subject").write_text("from-the-runner")
    project.build()
    assert mean(project) == 2


@pytest.fixture
def rounds(project, monkeypatch):
    monkeypatch.chdir(averaging(project).root)
    return watch(lambda: load("ckptbuild.yaml", {}), [], Settings(), Listener(), 0.01, poll=True)


@pytest.mark.parametrize("status", [503, 403])
def test_watch_outlives_an_outage(status, store, project, rounds):
    store.objects = {key: weights(2, MIB) for key in store.objects}
    store.refuse = lambda request, body: len(request.span) > MIB // 4 and Reply(status)
    next(rounds)
    assert not (project / "mean.safetensors").exists()
    store.refuse = lambda request, body: None
    next(rounds)
    assert mean(project) == 2


def test_watch_takes_renewed_keys(store, project, rounds, tmp_path):
    for step, token in ((4, "old"), (5, "new")):
        keys = f"aws_access_key_id={KEY}\naws_secret_access_key={SECRET}\naws_session_token={token}"
        (tmp_path / "credentials").write_text(f"[default]\n{keys}\n")
        expired = Reply(400, b"<Error><Code>ExpiredToken</Code></Error>")
        store.refuse = lambda r, body, token=token, expired=expired: (
            r.headers["x-amz-security-token"] != token and expired
        )
        store.objects[f"run/step-{step}.safetensors"] = weights(step)
        next(rounds)
        assert mean(project) == (1 + step) / 2


@pytest.mark.parametrize("name", ["run/step-{}.safetensors", "run/checkpoint-{}/model.safetensors"])
def test_a_cache_miss_reads_once_and_a_hit_reads_no_tensor(name, store, tmp_path):
    def clone(folder):
        store.reset()
        project = averaging(Project(tmp_path / folder))
        return project.states("--cache", tmp_path / "cache")["mean"], mean(project), round(store.sent / (4 * MIB))

    store.objects = {name.format(step): weights(step, MIB) for step in (1, 2, 3)}
    assert clone("first") == ("built", 2, 3)
    assert clone("second") == ("restored", 2, 0)
    assert clone("second") == ("fresh", 2, 0)
    store.objects[name.format(1)] = weights(4, MIB)
    assert clone("third") == ("built", 3, 3)


@pytest.mark.parametrize("source", ["s3://lab/run", "s3://lab/run/step-*.safetensors"])
def test_the_last_three_of_a_long_run_cost_few_requests(source, store, project):
    store.objects = {f"run/step-{step}.safetensors": weights(step) for step in range(1, 1601)}
    averaging(project, source, "last: 3").build()
    assert mean(project) == 1599
    read = {request.path.rpartition("-")[2].partition(".")[0] for request in store.requests if request.span}
    assert read <= {"1", "1598", "1599", "1600"}  # the first shows that the names and the stored steps agree
    assert len(store.requests) < 20
