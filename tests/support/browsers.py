"""Real browsers that reach nothing but loopback."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from selenium import webdriver

from tests.support.deployment import PATIENCE

CHROMIUM = shutil.which("chromium")
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
GECKODRIVER = shutil.which("geckodriver")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
needs_firefox = pytest.mark.skipif(
    not (FIREFOX and GECKODRIVER), reason="Firefox or geckodriver is not installed"
)
MARKUP = "<img src=x onerror=alert(1)>"
# Browsers treat loopback by these names as any site on plain HTTP, with no Sec-Fetch-Site.
HOSTS = ("opweld.test", "other.test")

_OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_FIREFOX_OFFLINE = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        expect.set_options(timeout=PATIENCE * 1000)
        yield (browser := playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE))
        browser.close()


@contextlib.contextmanager
def new_page(browser, **options):
    """A page with cookies of its own. An error in a script, or a dialog, fails the test."""
    with browser.new_context(ignore_https_errors=True, **options) as context:
        page, surprises = context.new_page(), []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("dialog", lambda dialog: surprises.append(dialog.message) or dialog.dismiss())
        yield page
        assert not surprises


def firefox():
    """Through Selenium, since Playwright drives only a Firefox of its own."""
    options = webdriver.FirefoxOptions()
    options.binary_location = FIREFOX
    options.accept_insecure_certs = True
    options.add_argument("--headless")
    for name, value in _FIREFOX_OFFLINE.items():
        options.set_preference(name, value)
    driver = webdriver.Firefox(options, webdriver.FirefoxService(GECKODRIVER))
    driver.implicitly_wait(PATIENCE)
    return driver
