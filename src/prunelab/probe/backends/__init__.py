"""Who answers a probe."""
