"""The launch rules, by topic. `rule.discover_rules` finds them, so there is no list to add to."""
