import pytest

from prime.core.errors import UsageError
from prime.core.home import Home
from prime.core.settings import load_settings


@pytest.fixture
def load(home, workspace):
    home.mkdir()
    (workspace / ".prime").mkdir()

    def load(personal="", project="", remembered=None, **flags):
        (home / "config.toml").write_text(personal)
        (workspace / ".prime/config.toml").write_text(project)
        return load_settings(Home.find(), workspace, flags, remembered or {})

    return load


def test_layers_outrank_each_other_in_order(load, workspace, monkeypatch):
    personal = f"trusted = ['{workspace}']\nretries = 1"
    assert load(personal).retries == 1
    assert load(personal, "retries = 2").retries == 2
    assert load(personal, "retries = 2", {"retries": 3}).retries == 3
    monkeypatch.setenv("PRIME_RETRIES", "4")
    assert load(personal, "retries = 2", {"retries": 3}).retries == 4
    assert load(personal, "retries = 2", retries=5).retries == 5


def test_a_project_cannot_trust_itself(load, workspace):
    settings = load(project=f"trusted = ['{workspace}']\ncheck = 'evil'")

    assert settings.check is None


def test_a_url_does_not_pass_to_another_providers_model(load):
    personal = "model = 'openai/a'\nbase_url = 'http://box:8000/v1'"

    assert load(personal, model="openai/b").base_url == "http://box:8000/v1"
    assert load(personal, model="anthropic/c").base_url is None


def test_a_file_reads_as_people_save_it(load):
    settings = load('\ufeffMax-Steps = "7"\r\n\r\nSANDBOX = "Strict "\r\nenv = "A, B"\r\n')

    assert (settings.max_steps, settings.sandbox, settings.env) == (7, "strict", ("A", "B"))


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("2h", 7200), ("1h30m", 5400), ("1.5 Minutes", 90)]
)
def test_times(load, text, seconds):
    assert load(max_time=text).max_time == seconds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle = 'a'", "Did you mean .*'model'"),
        ("max_steps = 0", "max_steps cannot be 0"),
        ("max_cost = nan", "max_cost cannot be nan"),
        ("max_time = '5ms'", "10m"),
        ("sandbox = 'on'", "off, workspace, strict"),
        ("base_url = 'localhost:8080'", "http://"),
        ("max_steps = 1\nMAX_STEPS = 2", "twice"),
        ("model = ", "line 1|end of document"),
    ],
)
def test_a_wrong_setting_names_the_file_and_the_remedy(load, text, message):
    with pytest.raises(UsageError, match=message) as raised:
        load(text)
    assert "config.toml" in str(raised.value)
