"""The sweep: it sends a server varied traffic, to find the simplest traffic that makes it fail.

A *condition* is one kind of traffic, such as four concurrent clients. A *trial* is a condition with
the replies that it got. `conditions` and `plan` lay out the traffic, `client` sends it, `files`
stores trials, and `analysis` judges them. `metrics` reads how many drafts the server accepted.
"""
