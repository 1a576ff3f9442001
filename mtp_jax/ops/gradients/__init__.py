"""Operations with backward passes that scale, for training. They are not batch-invariant.

Their time and memory grow with the work that a token really needs: there is no matrix of all
tokens by all tokens, and no expert runs on a token that did not choose it.
"""
