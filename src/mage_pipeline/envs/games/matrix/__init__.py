"""Repeated games with two actions a side: generated ones to train on, and the classics to be judged on."""
