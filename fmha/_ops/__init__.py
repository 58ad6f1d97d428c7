"""What an op is: its declarations, its plan, and xFormers' older way of writing one."""
