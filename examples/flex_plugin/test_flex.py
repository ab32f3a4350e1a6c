"""pip install ./examples/flex_plugin && pytest examples/flex_plugin"""

import pytest

from attnmux import UnsupportedError
from attnmux.testing import Scenario, run_scenario, scenarios


@pytest.mark.parametrize("scenario", scenarios("tiny"), ids=lambda scenario: scenario.name)
def test_conforms(scenario: Scenario) -> None:
    try:
        run_scenario("FLEX", scenario)
    except UnsupportedError as refusal:
        pytest.skip(str(refusal))
