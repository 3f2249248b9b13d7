//! The page's QR codes, read by a decoder that this project did not write.

use anyhow::{Context, Result, ensure};
use rqrr::{Grid, PreparedImage, SimpleGrid};
use serde_json::json;
use wgnode_lab::portal::Browser;

/// Scans the code as the page has drawn it.
pub fn scan(browser: &Browser) -> Result<String> {
    const SIDE: usize = 500;
    let script = "const canvas = new OffscreenCanvas(arguments[0], arguments[0]).getContext('2d'), code = document.querySelector('.qr');
        const scale = Math.floor(arguments[0] / code.viewBox.baseVal.width);
        canvas.scale(scale, scale);
        canvas.fill(new Path2D(code.querySelector('path').getAttribute('d')));
        return canvas.getImageData(0, 0, arguments[0], arguments[0]).data.filter((_, index) => index % 4 === 3).map(alpha => alpha >> 7).join('')";
    let dark: String = serde_json::from_value(browser.run(script, &[json!(SIDE)])?)?;
    let mut image = PreparedImage::prepare_from_bitmap(SIDE, SIDE, |x, y| {
        dark.as_bytes()[y * SIDE + x] == b'1'
    });
    Ok(image.detect_grids().first().context("the picture has no QR code")?.decode()?.1)
}

/// Texts of growing length, up to the longest that fits, must give every version and read back.
pub fn check_every_version(browser: &Browser) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(17);
    let lengths = (0..62).map(|step| 10 + step * 14 + step * step / 2).chain([2953, 2954]);
    let texts: Vec<String> =
        lengths.map(|length| (0..length).map(|_| random.alphanumeric()).collect()).collect();
    let script = "return import('/qr.js').then(({qrRows}) => arguments[0].map(qrRows))";
    let mut codes: Vec<Option<Vec<String>>> =
        serde_json::from_value(browser.run(script, &[json!(texts)])?)?;
    ensure!(codes.pop() == Some(None), "a text that is too long has got a code");
    let mut versions = std::collections::BTreeSet::new();
    for (text, rows) in texts.iter().zip(codes) {
        let rows = rows.context("a text that fits has got no code")?;
        let grid =
            Grid::new(SimpleGrid::from_func(rows.len(), |x, y| rows[y].as_bytes()[x] == b'1'));
        let (found, read) =
            grid.decode().with_context(|| format!("a code of {} rows", rows.len()))?;
        ensure!(read == *text, "version {} reads differently", found.version.0);
        versions.insert(found.version.0);
    }
    ensure!(versions.len() == 40, "only the versions {versions:?} were tried");
    Ok(())
}
