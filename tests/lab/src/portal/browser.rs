//! Chromium, driven through WebDriver as a person would use it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cluster::objects::{PATIENCE, text};
use crate::netns::Netns;
use crate::process::{self, Daemon};
use crate::tools::{self, CHROMIUM};
use crate::wait;

const DRIVER: &str = "http://127.0.0.1:9515";
/// WebDriver's name for the id of an element.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";
/// Chromium refuses to download into the home folder itself.
const DOWNLOADS: &str = "downloads";
/// The names, widths and heights of the screens on which each page is looked at.
const SCREENS: [(&str, u32, u32); 2] = [("phone", 360, 780), ("desktop", 1100, 720)];

pub struct Browser {
    host: Netns,
    session: String,
    _driver: Daemon,
    folder: TempDir,
}

impl Browser {
    pub fn start(host: &Netns) -> Result<Self> {
        tools::ensure([&CHROMIUM])?;
        let folder = tempfile::tempdir()?;
        // In a PID namespace of its own, the browser ends with its driver.
        let mut command = host.command("unshare");
        command
            .args(["--pid", "--kill-child", "--mount-proc"])
            .arg(CHROMIUM.program("chromedriver")?);
        command
            .arg("--port=9515")
            .env("HOME", folder.path())
            .env("TMPDIR", folder.path())
            .env("no_proxy", "*");
        let driver = Daemon::spawn("chromedriver", command)?;
        driver.wait_for("started successfully", PATIENCE)?;
        let options = json!({
            "binary": CHROMIUM.program("chromium")?,
            "args": ["--headless", "--no-sandbox", "--no-proxy-server", "--disable-gpu", "--disable-dev-shm-usage"],
            "prefs": {"download.default_directory": folder.path().join(DOWNLOADS)},
        });
        let logs = json!({"browser": "SEVERE", "performance": "ALL"});
        let wanted =
            json!({"alwaysMatch": {"goog:chromeOptions": options, "goog:loggingPrefs": logs}});
        let mut browser =
            Self { host: host.clone(), session: String::new(), _driver: driver, folder };
        browser.session = format!(
            "/{}",
            text(&browser.command("", &json!({"capabilities": wanted}))?["sessionId"])
        );
        browser.emulate(SCREENS[1], "light").map(|()| browser)
    }

    pub fn open(&self, url: &str) -> Result<()> {
        self.command("/url", &json!({"url": url})).map(drop)
    }

    /// Clicks the link or the button with this name, in the top dialog if one is open.
    pub fn click(&self, name: &str) -> Result<()> {
        let find = "return [...scope.querySelectorAll('a, button')].find(one => !one.disabled && (one.ariaLabel ?? one.textContent) === arguments[0])";
        self.act_on(find, name, "click", &json!({}))
    }

    /// Types into the field whose label starts with this text.
    pub fn type_into(&self, label: &str, keys: &str) -> Result<()> {
        let find = "return [...scope.querySelectorAll('label')].find(one => one.textContent.startsWith(arguments[0]))?.control";
        self.act_on(find, label, "value", &json!({"text": keys}))
    }

    /// Presses keys, wherever the focus is. They are characters, or WebDriver's codes.
    pub fn press(&self, keys: &str) -> Result<()> {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        let keyboard =
            json!({"type": "key", "id": "keyboard", "actions": strokes.collect::<Vec<_>>()});
        self.command("/actions", &json!({"actions": [keyboard]})).map(drop)
    }

    pub fn until_text(&self, wanted: &str) -> Result<()> {
        wait::until(&format!("{wanted:?} on the page"), PATIENCE, || {
            let shown = self.run("return document.body.innerText", &[])?;
            ensure!(text(&shown).contains(wanted), "it shows {shown}");
            Ok(Some(()))
        })
    }

    /// Runs a function's body in the page, and awaits its result.
    pub fn run(&self, script: &str, arguments: &[Value]) -> Result<Value> {
        self.command("/execute/sync", &json!({"script": script, "args": arguments}))
    }

    /// Waits for a download, and takes its text.
    pub fn take_download(&self, name: &str) -> Result<String> {
        let path = self.folder.path().join(DOWNLOADS).join(name);
        let read = || Ok(fs::read_to_string(&path).ok().filter(|content| !content.is_empty()));
        let content = wait::until(&format!("the download of {name}"), PATIENCE, read)?;
        Ok(fs::remove_file(&path).map(|()| content)?)
    }

    /// The entries since the last call: of `browser` its errors, and of `performance` all its requests.
    pub fn log(&self, kind: &str) -> Result<Vec<String>> {
        let entries = self.command("/se/log", &json!({"type": kind}))?;
        Ok(entries
            .as_array()
            .into_iter()
            .flatten()
            .map(|entry| text(&entry["message"]).to_owned())
            .collect())
    }

    /// Fails if the page is too wide for a screen. With `WGNODE_SCREENSHOTS` it also saves pictures there.
    pub fn check_layout(&self, name: &str) -> Result<()> {
        let folder = std::env::var_os("WGNODE_SCREENSHOTS");
        let themes = if folder.is_some() { &["dark", "light"][..] } else { &["light"] };
        for (theme, screen) in themes.iter().flat_map(|theme| SCREENS.map(|screen| (theme, screen)))
        {
            self.emulate(screen, theme)?;
            let overflows = "return [document.documentElement, ...document.querySelectorAll('dialog, .card')].some(one => one.scrollWidth > one.clientWidth)";
            ensure!(self.run(overflows, &[])? == false, "{name} is too wide for a {}", screen.0);
            if let Some(folder) = &folder {
                let is_whole = self.run("return !document.querySelector('dialog')", &[])?;
                let picture = self.devtools(
                    "Page.captureScreenshot",
                    json!({"captureBeyondViewport": is_whole}),
                )?;
                let path = Path::new(folder).join(format!("{name}-{}-{theme}.png", screen.0));
                fs::write(path, STANDARD.decode(text(&picture["data"]))?)?;
            }
        }
        Ok(())
    }

    fn emulate(&self, (_, width, height): (&str, u32, u32), theme: &str) -> Result<()> {
        let metrics =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", metrics)?;
        self.devtools("Emulation.setScrollbarsHidden", json!({"hidden": true}))?;
        let features = json!([{"name": "prefers-color-scheme", "value": theme}]);
        self.devtools("Emulation.setEmulatedMedia", json!({"features": features})).map(drop)
    }

    fn devtools(&self, command: &str, parameters: Value) -> Result<Value> {
        self.command("/goog/cdp/execute", &json!({"cmd": command, "params": parameters}))
    }

    /// Tries until the element is there, since the page may be loading or drawing itself again.
    fn act_on(&self, find: &str, name: &str, action: &str, body: &Value) -> Result<()> {
        let script = format!(
            "const scope = [...document.querySelectorAll('dialog')].at(-1) ?? document; {find} ?? document.body.innerText"
        );
        wait::until(&format!("{name:?} on the page"), PATIENCE, || {
            let found = self.run(&script, &[name.into()])?;
            let id = found[ELEMENT].as_str().with_context(|| format!("it shows {found}"))?;
            self.command(&format!("/element/{id}/{action}"), body).map(|_| Some(()))
        })
    }

    fn command(&self, path: &str, body: &Value) -> Result<Value> {
        let mut curl = self.host.command("curl");
        curl.args([
            "--silent",
            "--show-error",
            "--noproxy",
            "*",
            "--max-time",
            "90",
            "--json",
            "@-",
        ]);
        let output = process::run_with_input(
            curl.arg(format!("{DRIVER}/session{}{path}", self.session)),
            &body.to_string(),
        )?;
        let value = serde_json::from_str::<Value>(&output)?["value"].take();
        ensure!(
            value.get("error").is_none(),
            "WebDriver's {path} has failed: {}",
            value["message"]
        );
        Ok(value)
    }
}
