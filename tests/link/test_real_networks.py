"""The link as a company deploys it: with its own certificate authority, through a proxy, and checked by the doctor."""

import shutil
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from framework import UserError
from framework.config.composition import compose, read_settings, resolve
from framework.errors import LinkError, Refused
from framework.link.addresses import check_link, read_access
from framework.link.client import LinkClient
from framework.link.diagnosis import diagnose
from framework.link.server import LinkServer
from framework.link.wire import Wire
from tests.helpers import wait_until
from tests.link.forward import free_port
from tests.link.test_link import FAST, LIMIT, next_frame
from tests.link.test_two_sites import TINY, Sites

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
HERE = "0.0.0.0"
"""An address of this machine that does not count as loopback, so that the edge takes the proxy."""


@pytest.fixture(scope="module")
def company(tmp_path_factory):
    """Folders with certificates that OpenSSL has issued through an intermediate authority, and encrypted keys."""
    folder = tmp_path_factory.mktemp("company")

    def issue(name, issuer, *extensions, days=100):
        signer = ["-CA", f"{issuer}.pem", "-CAkey", f"{issuer}.key", "-passin", "pass:sésame"] * bool(issuer)
        added = [word for extension in extensions for word in ("-addext", extension)]
        key = "-newkey", "rsa:2048", "-keyout", f"{name}.key", "-passout", "pass:sésame"
        command = ["openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-days", str(days), "-out", f"{name}.pem"]
        subprocess.run([*command, *signer, *added], cwd=folder, check=True, capture_output=True)

    issue("root", None)
    issue("issuing", "root")
    sites = {"cloud": ("serverAuth", "localhost", 100), "edge": ("clientAuth", "office.example.org", 100)}
    sites |= {"printer": ("clientAuth", "printer.example.org", 3)}
    for name, (usage, host, days) in sites.items():
        issue(
            name,
            "issuing",
            f"subjectAltName=DNS:{host}",
            f"extendedKeyUsage={usage}",
            "basicConstraints=CA:FALSE",
            days=days,
        )
        (folder / name).mkdir()
        shutil.copy(folder / "root.pem", folder / name / "authority.pem")
        shutil.copy(folder / f"{name}.key", folder / name / "key.pem")
        chain = [(folder / f"{each}.pem").read_text() for each in (name, "issuing")]
        (folder / name / "certificate.pem").write_text("".join(chain))
    return folder


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("HORSESHOE_KEY_PASSWORD", "sésame")
    for name in "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY", "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    """The port of a real proxy that wants a password, and its log."""
    port, log = free_port(), (folder := tmp_path_factory.mktemp("proxy")) / "log"
    options = ["--hostname=127.0.0.1", f"--port={port}", "--basic-auth=me:p@ss/word", f"--log-file={log}"]
    options += ["--num-workers=1", "--num-acceptors=1", "--threaded", f"--data-dir={folder}", f"--cache-dir={folder}"]
    with subprocess.Popen([sys.executable, "-m", "proxy", *options]) as process:
        try:
            with socket.socket() as probe:
                wait_until(lambda: not probe.connect_ex(("127.0.0.1", port)))
            yield port, log
        finally:
            process.terminate()


def settings(company, site, address, folder=None, **more):
    return replace(FAST, site=site, address=address, certs=str(company / (folder or site)), **more)


@pytest.fixture
def cloud(company):
    """A cloud's wire that waits for the office, and its port."""
    wire, port = Wire(FAST, 20, LIMIT), free_port()
    access = read_access(settings(company, "cloud", f"127.0.0.1:{port}", peer_name="office.example.org"))
    LinkServer(wire, access, {"horseshoe": "9.9"})
    yield wire, port
    wire.fail(LinkError("The test is over."))
    threading.Thread(target=wire.release).start()


def dial(link, cloud):
    LinkClient(edge := Wire(FAST, 20, LIMIT), read_access(link), "session")
    try:
        assert edge.wait_until_up(20)
        edge.send(b"through")
        assert next_frame(cloud) == b"through"
    finally:
        edge.fail(LinkError("The test is over."))


def test_an_authoritys_certificate_is_accepted_only_with_the_expected_name(company, cloud):
    wire, port = cloud
    with pytest.raises(Refused, match=r"link\.peer_name"):
        dial(settings(company, "edge", f"localhost:{port}", folder="printer"), wire)
    with pytest.raises(Refused, match=r"name 127\.0\.0\.1.*link\.peer_name"):
        dial(settings(company, "edge", f"127.0.0.1:{port}"), wire)
    dial(settings(company, "edge", f"localhost:{port}"), wire)


def test_faults_of_the_certificates_are_named_and_an_early_expiry_is_warned_of(company, tmp_path, monkeypatch, capsys):
    def check(site, folder):
        check_link(settings(company, site, "localhost", folder), has_link=True)
        return capsys.readouterr().err

    assert check("edge", "edge") == ""
    assert "CN=printer expires at" in check("edge", "printer")
    backwards = shutil.copytree(company / "edge", tmp_path / "backwards")
    (backwards / "certificate.pem").write_text(
        (company / "issuing.pem").read_text() + (company / "edge.pem").read_text()
    )
    mistakes = {
        ("cloud", "cloud"): "link.peer_name",
        ("edge", "cloud"): "clientAuth",
        ("edge", backwards): f"link.certs={backwards}.* key ",
    }
    for arguments, message in mistakes.items():
        with pytest.raises(UserError, match=message):
            check(*arguments)
    for change in lambda name: monkeypatch.setenv(name, "guess"), monkeypatch.delenv:
        change("HORSESHOE_KEY_PASSWORD")
        with pytest.raises(UserError, match="HORSESHOE_KEY_PASSWORD"):
            check("edge", "edge")


def test_on_loopback_without_certs_only_the_same_user_can_be_the_edge(monkeypatch, tmp_path):
    def link(site):
        return read_settings(resolve(compose([f"link.site={site}", f"link.address=127.0.0.1:{port}"]))).link

    port, wire = free_port(), Wire(FAST, 20, LIMIT)
    LinkServer(wire, read_access(link("cloud")))
    try:
        assert "TLS" in dict(diagnose(read_access(link("edge")), 10))
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        with pytest.raises(Refused):
            list(diagnose(read_access(link("edge")), 10))
        assert not wire.has_been_up
    finally:
        wire.fail(LinkError("The test is over."))
        threading.Thread(target=wire.release).start()


def test_all_proxy_is_used_or_refused_and_never_passed_over(company, monkeypatch):
    link = settings(company, "edge", "gpu.example.org", peer_name="localhost")
    monkeypatch.setenv("all_proxy", "http://127.0.0.1:3128")
    assert read_access(link).proxy_address == "127.0.0.1:3128"
    monkeypatch.setenv("all_proxy", "socks5://127.0.0.1:1080")
    with pytest.raises(UserError, match="all_proxy"):
        read_access(link)


def test_the_proxy_needs_its_password_and_no_proxy_bypasses_it(company, cloud, proxy, monkeypatch):
    link = settings(company, "edge", f"{HERE}:{cloud[1]}", peer_name="localhost")
    monkeypatch.setenv("https_proxy", "socks5://me:secret@127.0.0.1:1")
    with pytest.raises(UserError, match="https_proxy") as raised:
        read_access(link)
    assert "secret" not in str(raised.value)
    monkeypatch.setenv("https_proxy", f"me:guess@127.0.0.1:{proxy[0]}")
    with pytest.raises(Refused, match=f"127.0.0.1:{proxy[0]} .*credentials"):
        dial(link, cloud[0])
    assert read_access(replace(link, address="localhost")).proxy is None
    assert read_access(replace(link, address="gpu.example.org")).proxy is not None
    monkeypatch.setenv("no_proxy", f".example.org, *.corp.example,10.0.0.0/8,gpu:1,{HERE}")
    direct = {"a.example.org": True, "anexample.org": False, "a.corp.example": True, "gpu:1": True, "gpu": False}
    direct |= {"10.1.2.3": True, "110.1.2.3": False}
    assert {address: read_access(replace(link, address=address)).proxy is None for address in direct} == direct
    dial(link, cloud[0])


def test_the_doctor_stops_at_the_first_check_that_fails(company, cloud, proxy, horseshoe, capsys, monkeypatch):
    def doctor(address, *more):
        code = horseshoe("doctor", f"link.address={address}", *more)
        printed = capsys.readouterr()
        assert code == 1
        return [line.split()[0] for line in printed.out.splitlines()], printed.err

    certs, address = f"link.certs={company}/edge", f"localhost:{cloud[1]}"
    cases = [
        (doctor(f"localhost:{free_port()}", certs), ["name"], "Nothing answers"),
        (doctor(address), ["name", "proxy", "port"], "link.certs"),
        (doctor(address, certs, "link.peer_name=other"), ["name", "proxy", "port"], "for the name other"),
        (doctor(address, f"link.certs={company}/printer"), ["name", "proxy", "port"], "link.peer_name"),
    ]
    monkeypatch.setattr("framework.link.server.PROTOCOL", 99)
    cases.append((doctor(address, certs), ["name", "proxy", "port", "TLS"], "99 there"))
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy[0]}")
    cases.append((doctor(f"{HERE}:{cloud[1]}", certs), ["name"], "407"))
    for (cleared, error), expected, message in cases:
        assert (cleared, message in error) == (expected, True), error
    assert not cloud[0].has_been_up


def test_a_cloud_that_the_doctor_has_checked_then_trains_through_the_proxy(
    company, proxy, train, horseshoe, tmp_path, capfd, monkeypatch
):
    monkeypatch.setenv("https_proxy", f"http://me:p%40ss%2Fword@127.0.0.1:{proxy[0]}")
    sites, common = Sites(company, tmp_path), [*TINY, "trainer.steps=2"]
    dialing = f"link.address={HERE}:{sites.port}", "link.peer_name=localhost"
    cloud = sites.start("cloud", *common, "link.peer_name=office.example.org")
    wait_until(lambda: "Waiting for an edge" in capfd.readouterr().out)
    assert horseshoe("doctor", *dialing, f"link.certs={company}/edge") == 0
    found = dict(line.split(maxsplit=1) for line in capfd.readouterr().out.splitlines() if line)
    assert list(found)[:-1] == ["name", "proxy", "port", "TLS", "versions", "delay", "rate"]
    assert found["proxy"].endswith("lets this edge through") and not found["rate"].startswith("0 ")

    summary = sites.start("edge", *common, *dialing).result()
    assert cloud.result()["steps"] == 2
    assert summary["final"]["train/loss"] == train(*common).summary()["final"]["train/loss"]
    wait_until(
        lambda: proxy[1].read_text().count(f"CONNECT {HERE}:{sites.port}") >= 2 + 2 * 8 + 1
    )  # two checks, two rates, the run
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert not any(secret in written + str(capfd.readouterr()).encode() for secret in (b"p%40ss", "sésame".encode()))
