"""The repeated prisoner's dilemma: its rules, generated opponents to train on, and the Axelrod library to hold out."""
