import pytest

from service.kube.resources import SECRETS


@pytest.mark.long
async def test_a_guest_on_three_members_goes_back_to_a_restored_snapshot(sandbox, make_guest, tmp_path):
    async with sandbox.etcd_cluster() as cluster:
        guest = await make_guest(replicas=1, etcd=cluster)
        await guest.client.create(SECRETS, "default", {"metadata": {"name": "before"}})
        backup = await cluster.save_snapshot(tmp_path / "backup.db")
        await guest.client.create(SECRETS, "default", {"metadata": {"name": "after"}})
        async with guest.stopped():
            await cluster.restore_snapshot(backup)
        await guest.settled()
        listed = await guest.client.list(SECRETS, "default")
        assert [each["metadata"]["name"] for each in listed] == ["before"]
    assert guest.namespace not in sandbox.guests
