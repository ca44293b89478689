"""s3fs against moto, an S3 server that runs on this machine, with made-up keys."""

import pickle
import shutil

import numpy as np
import pytest

import jaxlayers as jl
from tests.data.helpers import assert_same, by_id
from tests.data.sources.files.test_urls import COLUMNS, block_cache, read, write


@pytest.fixture(scope="module")
def s3():
    s3fs = pytest.importorskip("s3fs")
    moto_server = pytest.importorskip("moto.server")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        try:
            system = s3fs.S3FileSystem(
                key="made-up",
                secret="made-up",
                endpoint_url=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
                client_kwargs={"region_name": "us-east-1"},
                config_kwargs={"signature_version": "s3v4"},
            )
            system.call_s3("create_bucket", Bucket="bucket")
            yield system
        finally:
            server.stop()


def put(s3, key, data=b""):
    """Writes an object as another program would, so that s3fs's cached listings go stale."""
    s3.call_s3("put_object", Bucket="bucket", Key=key, Body=data)


@pytest.mark.parametrize("kind", ["Parquet", "TTree"])
@pytest.mark.usefixtures("either_way")
def test_s3_gives_the_batches_of_the_local_file(s3, tmp_path, kind):
    path = write(tmp_path, kind, group=4000)
    put(s3, path.name, path.read_bytes())
    source = read(f"s3://bucket/{path.name}", kind, storage_options=s3.storage_options)
    expected = list(jl.DataLoader(read(path, kind), 1000))
    assert_same(list(jl.DataLoader(pickle.loads(pickle.dumps(source)), 1000)), expected)


@pytest.mark.parametrize("pattern", ["", "/", "/*", "/*/*.parquet", "/**/a.parquet"])
@pytest.mark.slow
def test_folders_globs_and_folder_markers(s3, tmp_path, pattern):
    for marker in ("t/", "t/empty/", "t/n=0/", "t/n=1_$folder$", "t/_SUCCESS"):
        put(s3, marker)
    for n in (0, 1):
        put(s3, f"t/n={n}/a.parquet", write(tmp_path, "Parquet", {"id": [n + 5]}).read_bytes())
    source = jl.from_parquet(f"s3://bucket/t{pattern}", storage_options=s3.storage_options)
    assert_same(source[:], {"id": np.array([5, 6]), "n": np.array([0, 1])})


@pytest.mark.slow
def test_new_replaced_and_missing_objects_are_noticed(s3, tmp_path):
    def folder():
        return jl.from_parquet("s3://bucket/new", storage_options=s3.storage_options)

    with pytest.raises(FileNotFoundError, match="s3://bucket/new"):
        folder()
    for count, name in enumerate("ab", 1):
        put(s3, f"new/{name}.parquet", write(tmp_path, "Parquet", {"id": [1]}).read_bytes())
        source = folder()
        assert len(source) == count
    put(s3, "new/a.parquet", write(tmp_path, "Parquet", {"id": [2]}).read_bytes())
    with pytest.raises(OSError, match=r"s3://bucket/new/a\.parquet has changed"):
        source[:]


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/my%20data/a.parquet",
        "filecache::s3://bucket/my data",
        "blockcache::s3://bucket/my data/*",
        "zip://*.parquet::s3://bucket/all.zip",
    ],
)
@block_cache
@pytest.mark.slow
def test_escapes_caches_and_archives(s3, tmp_path, url):
    put(s3, "my data/a.parquet", write(tmp_path / "all", "Parquet").read_bytes())
    shutil.make_archive(tmp_path / "all", "zip", tmp_path / "all")
    put(s3, "all.zip", (tmp_path / "all.zip").read_bytes())
    assert_same(by_id(jl.from_parquet(url, storage_options={"s3": s3.storage_options})), COLUMNS)


@pytest.mark.slow
def test_a_presigned_url(s3, tmp_path):
    put(s3, "signed=1/a b.parquet", write(tmp_path, "Parquet").read_bytes())
    url = s3.sign("bucket/signed=1/a b.parquet")
    assert url.startswith("http://127.0.0.1:")
    assert_same(jl.from_parquet(url)[:], COLUMNS)
