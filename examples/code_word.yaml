# All that it takes to train on a game of one's own. Put code_word.py beside this file.
model:
  name: scratch

env:
  name: code_word.py:CodeWord
