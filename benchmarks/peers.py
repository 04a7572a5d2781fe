"""Run one peer, as its own documentation does, against a server: peers.py NAME URL."""

import sys

name, url = sys.argv[1:]
TASK, STEPS = "Count.", 10_000

if name == "smolagents":
    from smolagents import CodeAgent, OpenAIServerModel

    model = OpenAIServerModel("scripted", api_base=url, api_key="none")
    CodeAgent(tools=[], model=model, max_steps=STEPS, verbosity_level=-1).run(TASK)
elif name == "rlms":
    from rlm import RLM

    options = {"model_name": "scripted", "base_url": url, "api_key": "none"}
    RLM(backend="openai", backend_kwargs=options, max_iterations=STEPS).completion(TASK)
else:
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.config import get_config_from_spec
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models.litellm_model import LitellmModel

    config = get_config_from_spec("mini")
    prompts = {key: config["agent"][key] for key in ("system_template", "instance_template")}
    model = LitellmModel(model_name="openai/gpt-4o", cost_tracking="ignore_errors")
    DefaultAgent(model, LocalEnvironment(), cost_limit=0, **prompts).run(TASK)
