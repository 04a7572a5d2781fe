"""Each kind of session may do what this table says, and no more."""

from pathlib import Path

import pytest

from prime.core.errors import UsageError
from prime.core.settings import Settings
from prime.sessions.session_policy import SessionPolicy

POLICIES = {
    "personal": SessionPolicy(),
    "team": SessionPolicy(is_team=True),
    "trial": SessionPolicy(is_trial=True),
    "quarantined": SessionPolicy(is_quarantined=True),
}
GENEROUS = Settings(
    sandbox="workspace",
    mode="ask",
    wait_for_approval=True,
    allow_read=("/data",),
    allow_write=("/data",),
    allow_command=("git push",),
    allow_mcp=("mail",),
    env=("TOKEN",),
    trusted=("/code",),
    profile="large",
)


def allowed(says_yes):
    return {name for name, policy in POLICIES.items() if says_yes(policy)}


def restricted(policy):
    return policy.restrict(GENEROUS, "abc", Path("/code"))


@pytest.mark.parametrize(
    ("right", "kinds"),
    [
        ("reads_personal_instructions", {"personal", "quarantined"}),
        ("trusts_project_files", {"personal", "trial", "quarantined"}),
        ("holds_grants", {"personal", "team", "trial"}),
        ("has_outside_tools", {"personal", "team"}),
        ("edits_library", {"personal", "team"}),
        ("searches_sessions", {"personal", "team"}),
        ("learns", {"personal", "team", "quarantined"}),
    ],
)
def test_each_right_belongs_to_these_kinds_of_session(right, kinds):
    assert allowed(lambda policy: getattr(policy, right)) == kinds


@pytest.mark.parametrize(
    ("needs", "kinds"),
    [
        (["cell"], set(POLICIES)),
        (["sandbox"], {"personal", "team", "trial"}),
        (["read", "write", "network", "env", "command", "mcp", "trust"], {"personal", "trial"}),
    ],
)
def test_each_request_can_be_made_by_these_kinds_of_session(needs, kinds):
    for need in needs:
        assert allowed(lambda policy, need=need: not policy.refusal(need)) == kinds


@pytest.mark.parametrize(
    ("names", "kinds"),
    [
        (["allow_read", "allow_write", "allow_command", "allow_mcp", "env"], {"personal", "team"}),
        (["profile"], {"personal", "team"}),
        (["mode", "wait_for_approval"], {"personal", "team", "quarantined"}),
        (["sandbox"], {"personal", "team", "trial"}),
        (["trusted", "venv"], {"personal", "trial", "quarantined"}),
    ],
)
def test_each_setting_is_kept_by_these_kinds_of_session(names, kinds):
    for name in names:
        kept = getattr(GENEROUS, name)
        assert (
            allowed(lambda p, name=name, kept=kept: getattr(restricted(p), name) == kept) == kinds
        )


def test_a_team_needs_the_sandbox_and_unpromoted_code_runs_on_no_remote():
    with pytest.raises(UsageError, match="keeps a team's people apart"):
        POLICIES["team"].restrict(Settings(sandbox="off"), "abc", Path("/code"))
    with pytest.raises(UsageError, match="leave out --remote"):
        POLICIES["quarantined"].restrict(Settings(remote="gpu"), "abc", Path("/code"))
