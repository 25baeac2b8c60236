"""Downloads go to a server that the test starts, with made-up files."""

import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import pytest
import torch

import fnunsup as fu
from fnunsup.data import sets

IMAGES = (torch.arange(5 * 28 * 28) % 256).to(torch.uint8).view(5, 28, 28)
LABELS = torch.tensor([9, 0, 3, 3, 7], dtype=torch.uint8)
TRAIN_IMAGES, TRAIN_LABELS, *_ = sets.CHECKSUMS


def idx(x):
    return struct.pack(f">{x.ndim + 1}I", 0x800 + x.ndim, *x.shape) + x.numpy().tobytes()


def assert_made_up(train, test):
    for part, rows in (train, slice(3)), (test, slice(3, 5)):
        torch.testing.assert_close(part.x, IMAGES[rows, None] / 255, rtol=0, atol=0)
        torch.testing.assert_close(part.y, LABELS[rows].long())


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine without Debian's package, and a server of files that match the checksums."""
    folder, requests = tmp_path / "served", []
    folder.mkdir()
    for name, x in zip(sets.CHECKSUMS, [IMAGES[:3], LABELS[:3], IMAGES[3:], LABELS[3:]], strict=True):
        (folder / name).write_bytes(gzip.compress(idx(x)))
    sums = {name: "md5:" + hashlib.md5((folder / name).read_bytes()).hexdigest() for name in sets.CHECKSUMS}
    monkeypatch.setattr(sets, "CHECKSUMS", sums)
    monkeypatch.setattr(sets, "DEBIAN_FOLDER", tmp_path / "absent")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path[1:])

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        load = partial(fu.data.fashion_mnist, cache=tmp_path / "cache", url=f"http://127.0.0.1:{server.server_port}")
        yield SimpleNamespace(load=load, folder=folder, cache=tmp_path / "cache", requests=requests)
        server.shutdown()


def test_it_downloads_once_and_mends_a_damaged_cache(host):
    assert_made_up(*host.load())
    assert_made_up(*host.load())
    assert host.requests == list(sets.CHECKSUMS)
    (host.cache / TRAIN_LABELS).write_bytes(b"cut short")
    assert_made_up(*host.load())
    assert host.requests[4:] == [TRAIN_LABELS]


def test_the_default_cache_is_the_users(host, tmp_path, monkeypatch):
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "home" / name)
    assert_made_up(*host.load(cache=None))
    assert (tmp_path / "home/fnunsup/fashion-mnist" / TRAIN_IMAGES).is_file()


def test_a_download_with_another_checksum_is_refused_and_not_kept(host):
    (host.folder / TRAIN_LABELS).write_bytes(gzip.compress(idx(LABELS[1:4])))
    with pytest.raises(ValueError, match=f"{TRAIN_LABELS}.*does not match"):
        host.load()
    assert [path.name for path in host.cache.iterdir()] == [TRAIN_IMAGES]


def test_a_folder_or_the_package_needs_no_download(host, monkeypatch):
    assert_made_up(*host.load(str(host.folder)))
    monkeypatch.setattr(sets, "DEBIAN_FOLDER", host.folder)
    assert_made_up(*host.load())
    with pytest.raises(FileNotFoundError, match=f"`folder`.*lacks.*{TRAIN_IMAGES}"):
        host.load(host.folder / "elsewhere")
    assert host.requests == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (TRAIN_IMAGES, b"<html>", "damaged"),
        (TRAIN_IMAGES, gzip.compress(idx(IMAGES[:3]))[:-20], "damaged"),
        (TRAIN_IMAGES, gzip.compress(idx(IMAGES[:3])[:-1]), "not a whole IDX"),
        (TRAIN_IMAGES, gzip.compress(idx(LABELS[:3])), "not a whole IDX"),
        (TRAIN_LABELS, gzip.compress(idx(LABELS)), "3 train images but 5 labels"),
    ],
    ids=["not gzip", "cut gzip", "cut values", "labels for images", "other count"],
)
def test_a_bad_file_in_a_folder_is_named(host, name, content, message):
    (host.folder / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        host.load(host.folder)


@pytest.mark.slow
def test_the_real_files(fashion_folder):
    train, test = fu.data.fashion_mnist(fashion_folder)
    assert train.x.shape == (60_000, 1, 28, 28) and test.x.shape == (10_000, 1, 28, 28)
    assert train.y.bincount().tolist() == [6000] * 10 and test.y.bincount().tolist() == [1000] * 10
    assert (train.x.mean().item(), train.x.std().item()) == pytest.approx((0.2860, 0.3530), abs=1e-4)
    assert fu.data.FASHION_CLASSES[train.y[0]] == "Ankle boot"


@pytest.mark.slow
def test_the_checksums_are_those_of_debians_files_with_the_original_headers(fashion_folder):
    """Debian strips the name and time from each gzip header."""
    for name, checksum in sets.CHECKSUMS.items():
        time = 1504176606 if name.startswith("train") else 1504176627
        header = b"\x1f\x8b\x08\x08" + struct.pack("<I", time) + b"\0\3" + name.removesuffix(".gz").encode() + b"\0"
        assert "md5:" + hashlib.md5(header + (fashion_folder / name).read_bytes()[10:]).hexdigest() == checksum
