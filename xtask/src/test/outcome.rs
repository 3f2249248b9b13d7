//! What a step found: how many tests passed and failed, and its errors.

use std::fmt;
use std::iter::Sum;

use anyhow::Result;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub passed: u32,
    pub failed: u32,
    pub errors: Vec<String>,
}

impl Outcome {
    /// The counts in a test binary's output, whose summary reads
    /// `test result: ok. 3 passed; 0 failed; ...`.
    pub fn of_output(output: &str) -> Self {
        let count = |label: &str| {
            let summaries = output.lines().filter_map(|line| line.strip_prefix("test result: "));
            let numbers = summaries.filter_map(|line| line.split_once(label)?.0.rsplit(' ').next());
            numbers.filter_map(|number| number.parse::<u32>().ok()).sum()
        };
        Self { passed: count(" passed;"), failed: count(" failed;"), errors: Vec::new() }
    }

    /// Adds the error in `result`, if there is one. A failure that no test accounts for, such as a
    /// lint, a crash or a timeout, counts as one failed test, so a failed run never says `0 failed`.
    pub fn and(mut self, result: Result<()>) -> Self {
        if let Err(error) = result {
            self.failed = self.failed.max(1);
            self.errors.push(format!("{error:#}"));
        }
        self
    }
}

impl From<Result<()>> for Outcome {
    fn from(result: Result<()>) -> Self {
        Self::default().and(result)
    }
}

impl From<Result<Self>> for Outcome {
    fn from(result: Result<Self>) -> Self {
        result.unwrap_or_else(|error| Self::default().and(Err(error)))
    }
}

impl Sum for Outcome {
    fn sum<I: Iterator<Item = Self>>(outcomes: I) -> Self {
        outcomes.fold(Self::default(), |total, next| Self {
            passed: total.passed + next.passed,
            failed: total.failed + next.failed,
            errors: [total.errors, next.errors].concat(),
        })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} passed, {} failed", self.passed, self.failed)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn summaries_are_added_up_and_ignored_tests_do_not_count() {
        let output = "test a ... ok\ntest result: ok. 12 passed; 0 failed; 3 ignored\n\
            test result: FAILED. 1 passed; 2 failed; 1 ignored\n";
        assert_eq!(Outcome::of_output(output).to_string(), "13 passed, 2 failed");
    }

    #[test]
    fn an_error_counts_as_a_failure_only_if_no_failed_test_explains_it() {
        let exited = |output| Outcome::of_output(output).and(Err(anyhow!("exit status: 101")));
        let (crashed, failed) = (exited(""), exited("test result: FAILED. 5 passed; 2 failed;"));
        assert_eq!((crashed.failed, failed.failed), (1, 2));
        let total: Outcome = [crashed, failed].into_iter().sum();
        assert_eq!((total.to_string(), total.errors.len()), ("5 passed, 3 failed".to_owned(), 2));
    }
}
