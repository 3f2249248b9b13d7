//! How the demos print their steps.

pub fn step(title: &str) {
    println!("\n==> {title}");
}

pub fn indented(text: &str) {
    text.lines().for_each(|line| println!("    {line}"));
}
