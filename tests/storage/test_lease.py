"""A remote lease, between hosts whose clocks differ and through outages."""

import time
import uuid

import pytest
import servers
from proxy import proxy

from prefect_chunks.storage.checksums import to_checked_json
from prefect_chunks.storage.errors import LeaseLostError, StorageError
from prefect_chunks.storage.folder import open_folder
from prefect_chunks.storage.lease import hold, holder
from prefect_chunks.storage.names import LEASE

DAY = 86_400


class WaitedError(Exception):
    pass


def never_wait(message):
    raise WaitedError(message)


@pytest.fixture(params=["s3", "memory", "sftp"])
def folder(request, tmp_path):
    if request.param == "sftp":
        with servers.sftp(tmp_path) as url:
            yield open_folder(f"{url}/job", servers.SFTP_LOGIN)
    elif request.param == "s3":
        yield open_folder(request.getfixturevalue("bucket"))
    else:
        yield open_folder(f"memory://{uuid.uuid4().hex}")


@pytest.fixture
def front(s3_server):
    with proxy(s3_server) as server:
        yield server


@pytest.fixture
def distant(front, bucket):
    config = {"retries": {"total_max_attempts": 1}}
    return open_folder(bucket, {"endpoint_url": front.url, "config_kwargs": config})


def claim_from_another_host(folder, skew, seconds):
    claim = {"token": "other", "expires": time.time() + skew + seconds, "seconds": seconds}
    folder.write(LEASE, [to_checked_json(claim)])


def test_a_holder_whose_clock_is_behind_keeps_its_lease(folder):
    claim_from_another_host(folder, -DAY, 60)
    assert holder(folder) == "other"
    with pytest.raises(WaitedError), hold(folder, never_wait):
        pass
    assert holder(folder) == "other"


def test_a_dead_holder_whose_clock_was_ahead_loses_its_lease(folder):
    claim_from_another_host(folder, DAY, 0.5)
    with hold(folder, print) as lease:
        assert (lease.waited, holder(folder)) == (True, lease.token)
    assert holder(folder) is None
    with hold(folder, never_wait) as lease:
        assert time.time() < lease.expires <= time.time() + 60


def test_a_lease_that_was_taken_over_stays_lost(folder):
    with hold(folder, never_wait) as lease:
        claim_from_another_host(folder, 0, 60)
        for _ in range(2):
            with pytest.raises(LeaseLostError):
                lease.confirm()
    assert holder(folder) == "other"


def test_on_s3_a_lease_that_has_long_expired_is_taken_without_waiting(bucket):
    folder = open_folder(bucket)
    claim_from_another_host(folder, DAY, 0.5)
    servers.wait_until(lambda: folder.age(LEASE) > 0.5)
    with hold(folder, never_wait) as lease:
        assert holder(folder) == lease.token


def test_a_renewal_that_landed_unseen_does_not_cost_the_lease(front, distant):
    with hold(distant, never_wait) as lease:
        faults = iter(["lose reply"])
        front.fault = lambda method, path: next(faults, 500)
        with pytest.raises(StorageError):
            lease.confirm()
        front.fault = lambda method, path: None
        lease.confirm()
        assert holder(distant) == lease.token


def test_an_outage_does_not_count_against_the_holder(front, distant, bucket):
    claim_from_another_host(distant, 0, 2)
    direct = open_folder(bucket)
    servers.wait_until(lambda: holder(direct) is None)
    faults = iter([500])
    front.fault = lambda method, path: next(faults, None)
    assert holder(distant) == "other"
