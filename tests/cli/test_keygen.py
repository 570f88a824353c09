"""`keyring keygen`."""

from service.keys import age
from tests.cli.running import Cli


async def test_an_identity_is_private_opens_what_its_recipient_seals_and_is_never_replaced(tmp_path):
    path = tmp_path / "escrow identity.txt"
    made = await Cli()("keyring", "keygen", "-f", str(path))
    (recipient,) = made.out.splitlines()
    content = path.read_bytes()
    assert (made.code, path.stat().st_mode & 0o777) == (0, 0o600)
    assert age.unseal(age.seal(b"x", [age.recipient(recipient)]), age.identities_in(content)) == b"x"
    assert "AGE-SECRET-KEY" not in made.out + made.err

    again = await Cli()("keyring", "keygen", "-f", str(path))
    assert (again.code, again.out, path.read_bytes()) == (2, "", content)
    assert "exists" in again.err
