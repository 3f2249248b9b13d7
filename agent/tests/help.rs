//! Every command's `--help`, and the shell completions.

use std::process::Command;

fn wgnode(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_wgnode")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{arguments:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_command_has_an_example_and_is_completed() {
    let (help, script) = (wgnode(&["--help"]), wgnode(&["completions", "bash"]));
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    let commands: Vec<&str> = listed.filter(|name| *name != "help").collect();
    assert!(commands.len() > 12, "{help}");
    for command in commands {
        assert!(
            wgnode(&[command, "--help"]).contains("Example") && script.contains(command),
            "{command}"
        );
    }
    assert_eq!(wgnode(&["--version"]), format!("wgnode {}\n", env!("CARGO_PKG_VERSION")));
}
