"""Explaining a job from its files: facts are collected first, and rules then draw conclusions from them."""
