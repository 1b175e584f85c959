"""What the rules for overflow by size share."""
