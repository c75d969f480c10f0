"""What the process that forks the victims imports first."""

from tests.pipeline.victims import warm_up

warm_up()
