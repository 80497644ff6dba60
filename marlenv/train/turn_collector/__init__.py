"""`TurnCollector`, and the actor, tape and credit by which it differs from a `Collector`."""
