"""`publish`, against an S3 server on loopback. The judge of the copy is boto3."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import Project
from faults import save
from object_store import Reply, contents
from safetensors.numpy import load
from tiny import save_run

WORKFLOW = Path(__file__).parents[2] / "examples/github-actions/ship.yml"
pytestmark = pytest.mark.usefixtures("proxy")


def copy(bucket, prefix):
    """The objects at or below a key."""
    keys = [key for key in bucket.keys() if f"{key}/".startswith(f"{prefix}/")]  # noqa: SIM118
    return {
        key[len(prefix) + 1 :]: bucket.client.get_object(Bucket=bucket.name, Key=key)["Body"].read() for key in keys
    }


def folder(project, bucket, size=24):
    project.manifest(f"exports: {{web: {{from: run/, format: tfjs, shard_size: {size}, publish: {bucket.url}/m/web}}}}")


def test_one_clone_builds_and_another_checks_pulls_and_exports(project, bucket, tmp_path):
    manifest = f"averages: {{average: {{from: run/, last: 2, publish: {bucket.url}/models/}}}}\n"
    project.manifest(manifest)
    save_run(project, [1, 2, 4])
    project.run("--cache", f"{bucket.url}/cache")
    assert copy(bucket, "models/average.safetensors") == contents(project / "build/average.safetensors")

    clone = Project(tmp_path / "clone")
    shutil.copy(project / "ckptbuild.lock", clone.root)
    keys = f"from: average, format: safetensors, dtype: float16, publish: {bucket.url}/ship"
    clone.manifest(f"{manifest}exports: {{ship: {{{keys}}}}}")
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["ship"]["steps"]
    script = "\n".join(step["run"] for step in steps if step.get("run", "").startswith("ckptbuild"))
    script = f'ckptbuild() {{ "{sys.executable}" -m ckptbuild "$@"; }}\n{script}'
    more = {"CKPTBUILD_CACHE": f"{bucket.url}/cache", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    subprocess.run(["bash", "-ec", script], cwd=clone.root, env=os.environ | more, check=True)
    shipped = load(copy(bucket, "ship")[""])["w"]
    assert shipped.dtype == np.float16 and (shipped == 3).all()
    clone.run("status", "--check", "--lock-only")


def test_it_is_published_once_and_again_after_a_change(project, bucket, proxy):
    folder(project, bucket)
    save(project, 1)
    assert project.build()["web"]["published"] == f"{bucket.url}/m/web"
    assert copy(bucket, "m/web") == contents(project / "build/web")
    proxy.reset()
    shutil.rmtree(project / ".ckptbuild")
    assert project.states() == {"web": "fresh"} and not proxy.requests
    project.run("-B")
    assert {request.method for request in proxy.requests} == {"GET"}
    folder(project, bucket, size=1000)
    project.run()
    assert copy(bucket, "m/web") == contents(project / "build/web")


def test_a_failed_upload_keeps_the_output_and_is_tried_again(project, bucket, proxy):
    folder(project, bucket)
    save(project, 1)
    proxy.meddle = lambda request, forward: Reply(503) if request.method == "PUT" else forward()
    assert "503" in project.failure()
    before = (project / "build/web/weights_manifest.json").stat()
    assert project.targets("status", "--check", code=3)["web"]["reasons"] == ["not published yet"]
    proxy.meddle = None
    shutil.rmtree(project / "run")
    assert "published to" in project.run().out
    assert copy(bucket, "m/web") == contents(project / "build/web")
    assert (project / "build/web/weights_manifest.json").stat().st_mtime_ns == before.st_mtime_ns


@pytest.mark.parametrize("first", [True, False])
def test_what_others_put_there_is_not_replaced(project, bucket, first):
    folder(project, bucket)
    save(project, 1)
    if not first:
        project.run()
        save(project, 2)
    (name, *_) = (
        (name for name in contents(project / "build/web") if name.endswith(".json")) if not first else ["x.bin"]
    )
    for key in (name, "notes.txt"):
        bucket.put(f"m/web/{key}", b"theirs")
    before = copy(bucket, "m")
    assert "--overwrite" in project.failure() and copy(bucket, "m") == before
    project.run("--overwrite")
    assert copy(bucket, "m/web") == dict.fromkeys((name, "notes.txt"), b"theirs") | contents(project / "build/web")


def test_a_file_of_others_is_not_replaced(project, bucket):
    project.manifest(f"averages: {{mean: {{from: run/, publish: {bucket.url}/model}}}}")
    save_run(project, [1, 2])
    bucket.put("model", b"theirs")
    assert "--overwrite" in project.failure() and copy(bucket, "model") == {"": b"theirs"}


def test_two_targets_cannot_share_a_url(project, bucket):
    project.manifest(f"averages: {{m: {{from: run/, last: '${{k}}', matrix: {{k: [1, 2]}}, publish: {bucket.url}/m}}}}")
    save_run(project, [1, 2])
    assert "also published" in project.run("-k", code=1).err and not bucket.keys()


@pytest.mark.slow
def test_a_kill_at_every_request_leaves_no_false_whole_and_a_rerun_converges(project, bucket, proxy, tmp_path):
    folder(project, bucket, size=16)
    save(project, 1)
    project.run()
    old, stored = contents(project / "build/web"), copy(bucket, "m")
    folder(project, bucket, size=24)
    save(project, 2)
    for number in itertools.count():
        runner = Project(shutil.copytree(project.root, tmp_path / f"runner-{number}"))
        for key in bucket.keys():  # noqa: SIM118
            bucket.client.delete_object(Bucket=bucket.name, Key=key)
        for key, data in stored.items():
            bucket.put(f"m/{key}", data)
        count = itertools.count()

        def strike(request, forward, count=count, number=number):
            reply = forward()
            if request.method != "GET" and next(count) == number:  # a kill at a read leaves the same in the bucket
                process.kill()  # noqa: B023
            return reply

        proxy.meddle = strike
        process = runner.spawn()
        process.communicate()
        proxy.meddle = None
        left, new = copy(bucket, "m/web"), contents(runner / "build/web")
        marked = left.pop("ckptbuild-unfinished", None)
        assert left in (old, new) or (marked and "weights_manifest.json" not in left), number
        assert left.items() <= old.items() or left.items() <= new.items(), number
        if number % 2:  # the next build may have moved on
            save(runner, 3)
        runner.run()
        assert copy(bucket, "m/web") == contents(runner / "build/web"), number
        if process.returncode == 0:
            break
    assert number > 8


def test_a_folder_that_is_being_published_is_not_read(project, bucket):
    save(project, 1, name="model/model.safetensors")
    bucket.fill("m", project / "model")
    bucket.put("m/ckptbuild-unfinished", b"")
    assert "still being published" in project.run("export", f"{bucket.url}/m", "-o", "out.npz", code=1).err


def test_a_url_that_returns_to_a_target_gets_its_copy_again(project, bucket):
    save_run(project, [1, 2, 3])
    for chosen in "aba":
        keys = {"a": "last: 2", "b": "last: 3"}
        keys[chosen] += f", publish: {bucket.url}/model"
        project.manifest("averages: {{a: {{from: run/, {a}}}, b: {{from: run/, {b}}}}}".format(**keys))
        assert project.targets("status", "--check", "--lock-only", code=3)[chosen]["state"] == "stale"
        project.run()
        assert copy(bucket, "model") == contents(project / f"build/{chosen}.safetensors")


@pytest.mark.parametrize("whole", [True, False])
def test_an_older_lock_repairs_a_partial_copy_and_leaves_a_whole_one(project, bucket, proxy, whole):
    folder(project, bucket)
    save(project, 1)
    project.run()
    lock = (project / "ckptbuild.lock").read_bytes()
    folder(project, bucket, size=16)
    if not whole:
        proxy.meddle = lambda request, forward: Reply(503) if request.method in ("DELETE", "POST") else forward()
    project.run(code=int(not whole))
    proxy.meddle, newer = None, contents(project / "build/web")
    folder(project, bucket)
    (project / "ckptbuild.lock").write_bytes(lock)
    assert ("another version" in project.run().err) == whole
    assert copy(bucket, "m/web") == (newer if whole else contents(project / "build/web"))


def test_an_output_that_is_made_again_is_not_sent_again(project, bucket, proxy):
    folder(project, bucket)
    save(project, 1)
    project.run()
    shutil.rmtree(project / "build")
    proxy.reset()
    assert not project.run().err and {request.method for request in proxy.requests} == {"GET"}


def test_a_link_is_published_again_when_what_it_leads_to_changes(project, bucket):
    link = f"{{run: 'ln -s $PWD/${{mean}} ${{output}}', publish: {bucket.url}/latest}}"
    project.manifest(f"averages: {{mean: {{from: run/}}}}\ncommands: {{latest: {link}}}")
    for step in (1, 2):
        save_run(project, [0, step])
        project.run()
        assert copy(bucket, "latest") == contents(project / "build/mean.safetensors")


def test_two_spellings_of_one_url_cannot_be_shared(project, bucket):
    a, b = (f"{{from: run/, publish: {bucket.url}/m/{name}}}" for name in ("", "a.safetensors"))
    project.manifest(f"averages: {{a: {a}, b: {b}}}")
    save_run(project, [1, 2])
    assert "also published" in project.run("-k", code=1).err and not bucket.keys()


def test_values_from_the_environment_are_not_shown_or_recorded(project, bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("PLACE", f"{bucket.url}/hidden-place")
    monkeypatch.setenv("NAME", "hidden-name")
    project.manifest("""
        averages:
          one: {from: run/, output: 'build/${env.NAME}.safetensors', publish: '${env.PLACE}/'}
          each: {from: run/, last: 2, sliding: true, publish: '${env.PLACE}/${step}/'}
    """)
    save_run(project, [1, 2, 3])
    bucket.put("hidden-place/hidden-name.safetensors", b"theirs")
    said = [project.run("-k", "--cache", tmp_path / "cache", code=1), project.run("--overwrite", "--json")]
    said.append(project.run("report"))
    assert {"hidden-place/2/each@2.safetensors", "hidden-place/3/each@3.safetensors"} < set(bucket.keys())
    files = [project / "ckptbuild.lock", project / "ckptbuild-report.html", *tmp_path.glob("cache/v1/results/*")]
    assert "hidden-" not in str([said, [file.read_text() for file in files], copy(bucket, "hidden-place").values()])


def test_a_single_job_publishes(project, bucket):
    import ckptbuild

    save_run(project, [1, 2])
    project.run("average", "run", "-o", "mean.safetensors", "--publish", f"{bucket.url}/m/")
    assert copy(bucket, "m/mean.safetensors") == contents(project / "mean.safetensors")
    project.write("card.md", "# A model")
    with contextlib.chdir(project.root):
        ckptbuild.export("run", output="web", format="tfjs", files="card.md", publish=f"{bucket.url}/web")
    assert copy(bucket, "web") == contents(project / "web") and "card.md" in copy(bucket, "web")
