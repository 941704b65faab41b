"""A compression setting as users type it: `auto`, the path of a plan, or rules."""

import os

from psrt.compression.rules import parse_rules
from psrt.planner.goal import is_auto, parse_goal
from psrt.planner.plan import is_plan_path, load_plan


def check_setting(text: str, source: str = "PSRT_COMPRESSION") -> None:
    """Lets a launcher refuse a mistake before it starts any process."""
    if is_auto(text):
        parse_goal(text, source)
    elif not is_plan_path(text):
        parse_rules(text, source)
    elif os.path.exists(text):  # it may be on the workers' machines only
        load_plan(text)
