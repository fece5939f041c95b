"""The checks of an agent's run. Each is a pure function of a request's history and its reply.

A detector follows the messages in order and reports a defect on the first reply that shows it. Replaying the history
therefore tells whether an earlier call has already reported it, with no state between calls.
"""
