"""The crawl service, which fetches pages and extracts their text."""
