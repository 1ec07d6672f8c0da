"""Reports the filter's performance on delivered mail, from the daily counts."""
