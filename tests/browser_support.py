"""What a user does on a page of the studio."""

import pytest
from playwright.sync_api import expect

IN_BROWSER = [pytest.mark.slow, pytest.mark.xdist_group("browser")]  # Groups start first, and these take longest.


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def confirm(page, name):
    page.get_by_role("dialog").get_by_role("button", name=name, exact=True).click()


def go(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()
    page.wait_for_function("name => document.title.startsWith(name) && window.did_handshake", arg=name)


def field(page, key):
    return page.locator(".field", has=page.get_by_label(key, exact=True))


def type_in(page, key, value):
    page.get_by_label(key, exact=True).fill(value)


def choose(page, key, option):
    page.locator(".q-select", has=page.get_by_label(key, exact=True)).click()
    page.get_by_role("option", name=option).first.click()


def expect_text(page, selector, words):
    expect(page.locator(selector).filter(has_text=words).first).to_be_visible()
