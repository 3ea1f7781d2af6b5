"""The kinds of target: the options, the inputs and the action of each."""
