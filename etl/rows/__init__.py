"""What a spec does to rows before the features see them: mapping, a function, derived columns and filters."""
