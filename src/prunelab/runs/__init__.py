"""Run folders, their events, and the async engine that starts, follows, stops and resumes them."""
