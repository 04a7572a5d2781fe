"""The transfer suite tests each rule on kinds of question that did not teach it."""

import re

from prime_archive.suites import load_suite


def kinds(suite, *splits):
    return {re.sub(r"\w+\.\w+", "FILE", t.prompt) for t in suite.tasks if t.split in splits}


def test_no_tested_kind_of_question_is_taught():
    suite = load_suite("house-transfer")

    assert len(kinds(suite, "test")) == 12
    assert kinds(suite, "test").isdisjoint(kinds(suite, "train", "dev"))


def test_only_the_stated_form_gives_the_rule_and_its_tasks_are_otherwise_the_same():
    pairs = zip(*(load_suite(f"house-transfer{x}").tasks for x in ("", ":stated")), strict=True)

    for plain, stated in pairs:
        assert stated.prompt == f"{plain.prompt}\n{plain.feedback}"
        assert (stated.id, stated.files, stated.answer) == (plain.id, plain.files, plain.answer)


def test_an_answer_passes_only_with_the_rule():
    suite = load_suite("house-transfer")
    [task] = [each for each in suite.tasks if each.id == "test-prices-0"]
    highest = max(map(int, re.findall(r",(\d+)", *task.files.values())))

    assert [suite.grade(task, x) for x in (f"${highest / 100:.2f}", str(highest), "")] == [1, 0, 0]
