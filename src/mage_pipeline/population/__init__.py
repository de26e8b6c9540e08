"""Who plays whom, in which seat and with which seeds."""
