//! What a check has found.

pub struct Finding {
    pub passed: bool,
    pub figures: String,
    /// The later checks could show nothing.
    pub ends_the_run: bool,
}

impl Finding {
    pub fn new(passed: bool, figures: String) -> Self {
        Self { passed, figures, ends_the_run: false }
    }

    pub fn fatal(figures: String) -> Self {
        Self { passed: false, figures, ends_the_run: true }
    }
}

/// Ascending numbers, like `1, 5 to 9`. A long list is cut short.
pub fn ranges(numbers: impl IntoIterator<Item = usize>) -> String {
    const MOST: usize = 8;
    let numbers: Vec<_> = numbers.into_iter().collect();
    let mut runs = numbers.chunk_by(|before, next| before + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first} to {last}"),
        _ => run[0].to_string(),
    });
    let shown = runs.by_ref().take(MOST).collect::<Vec<_>>().join(", ");
    if runs.next().is_some() { format!("{shown} and more") } else { shown }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_joined_and_a_long_list_is_cut() {
        assert_eq!(ranges([1, 5, 6, 7, 9]), "1, 5 to 7, 9");
        assert_eq!(ranges((0..100).step_by(2)), "0, 2, 4, 6, 8, 10, 12, 14 and more");
    }
}
