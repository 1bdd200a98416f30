"""Readers of the data that users give: tables, questions, text, images and audio."""
