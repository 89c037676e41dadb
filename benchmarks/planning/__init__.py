"""The planner's predictions and its speed."""
